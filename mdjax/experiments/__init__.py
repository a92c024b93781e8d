"""Cross-validation for the committee paper's tables."""
