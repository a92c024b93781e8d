"""The names of views and classes in a clinician's words. `predict` imports this, so it imports nothing."""

VIEW_NAMES = {
    "photo": "all views together",
    "joint": "all views, changed at once",
    "whole": "the whole photo",
    "crop": "close-up of the lesion",
    "fixed_center": "center of the lesion, at a fixed scale",
    "center": "center of the lesion",
    "border": "border of the lesion",
    "color_asymmetry": "asymmetry of color",
    "lesion_only": "the lesion without the skin",
    "spotlight": "the lesion with the skin dimmed",
}
CLASS_NAMES = {
    "MEL": "melanoma",
    "NV": "nevus",
    "BCC": "basal cell carcinoma",
    "AKIEC": "actinic keratosis or Bowen's disease",
    "SCC": "squamous cell carcinoma",
    "BKL": "benign keratosis",
    "DF": "dermatofibroma",
    "VASC": "vascular lesion",
}
