"""From files to arrays: images, label tables, splits and the array store."""
