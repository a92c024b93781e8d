"""The results that the committee paper reports. A pair is (mean, standard deviation)."""

from typing import NamedTuple

Reported = dict[str, float | tuple[float, float]]

IMAGE_COUNT = 25_331
MELANOMA_PREVALENCE = 0.18

METRICS_AT_HALF = ("accuracy", "balanced_accuracy", "false_negative_rate", "auc")
SECOND_ROUND_METRICS = ("balanced_accuracy", "false_negative_rate", "auc", "minutes")
MEAN_CURVE_METRICS = ("auc", "best_balanced_accuracy", "false_positive_rate_at_10_percent_misses")


class SegmenterResults(NamedTuple):
    trained_on: str
    in_domain: Reported
    """On the held-out split of its training dataset."""
    cross_domain: Reported
    """On the held-out split of the other dataset: PH2 or ISIC 2018."""
    empty_rate: float
    """On ISIC 2019."""


def _create_table(columns: tuple[str, ...], rows: dict[str, list[float | tuple[float, float]]]) -> dict[str, Reported]:
    return {name: dict(zip(columns, row, strict=True)) for name, row in rows.items()}


TABLE_1 = {
    ("U-Net", "smallest"): SegmenterResults(
        "PH2", {"iou": 0.853, "dice": 0.916}, {"iou": 0.589, "dice": 0.695}, 0.0058
    ),
    ("U-Net+ECA", "smallest"): SegmenterResults(
        "PH2", {"iou": 0.851, "dice": 0.915}, {"iou": 0.6, "dice": 0.701}, 0.0019
    ),
    ("U-Net+ECA", "largest"): SegmenterResults(
        "ISIC 2018", {"iou": 0.812, "dice": 0.883}, {"iou": 0.822, "dice": 0.897}, 0.0
    ),
}

TABLE_2 = _create_table(
    METRICS_AT_HALF,
    {
        "densenet121": [(0.8944, 0.0030), (0.7817, 0.0111), (0.3938, 0.0255), (0.9128, 0.0074)],
        "densenet169": [(0.8964, 0.0069), (0.7985, 0.0164), (0.3540, 0.0442), (0.9240, 0.0113)],
        "densenet201": [(0.9001, 0.0027), (0.8073, 0.0103), (0.3370, 0.0232), (0.9270, 0.0079)],
        "inception_resnet_v2": [(0.8998, 0.0107), (0.7919, 0.0261), (0.3761, 0.0523), (0.8922, 0.0468)],
        "inception_v3": [(0.8972, 0.0046), (0.7978, 0.0132), (0.3569, 0.0320), (0.9151, 0.0061)],
        "resnet50": [(0.9092, 0.0086), (0.8198, 0.0136), (0.3193, 0.0223), (0.9340, 0.0063)],
        "resnet101": [(0.9085, 0.0074), (0.8119, 0.0086), (0.3385, 0.0133), (0.9367, 0.0081)],
        "resnet152": [(0.9127, 0.0042), (0.8254, 0.0163), (0.3105, 0.0380), (0.9402, 0.0076)],
        "xception": [(0.9011, 0.0093), (0.8091, 0.0233), (0.3341, 0.0485), (0.9280, 0.0085)],
    },
)

TABLE_3 = _create_table(
    SECOND_ROUND_METRICS,
    {
        "densenet201": [(0.8453, 0.0114), (0.2388, 0.0167), (0.9335, 0.0111), (463, 197)],
        "resnet152": [(0.8288, 0.0158), (0.2758, 0.0223), (0.9260, 0.0122), (436, 161)],
        "xception": [(0.8455, 0.0076), (0.2377, 0.0159), (0.9298, 0.0051), (738, 185)],
    },
)

TABLE_4 = _create_table(
    METRICS_AT_HALF,
    {
        "whole": [(0.8995, 0.0189), (0.8453, 0.0114), (0.2388, 0.0167), (0.9335, 0.0099)],
        "color_asymmetry": [(0.7982, 0.0266), (0.7546, 0.0237), (0.3131, 0.0932), (0.8435, 0.0162)],
        "center": [(0.8751, 0.0132), (0.7901, 0.0123), (0.3421, 0.0369), (0.8988, 0.0057)],
        "border": [(0.8297, 0.0209), (0.7532, 0.0136), (0.3658, 0.0574), (0.8553, 0.0096)],
        "veil": [(0.7975, 0.0050), (0.6069, 0.0098), (0.6895, 0.0182), (0.6474, 0.0110)],
    },
)

TABLE_5 = _create_table(
    METRICS_AT_HALF,
    {
        "softmax": [(0.9161, 0.0098), (0.8500, 0.0220), (0.2529, 0.0545), (0.9408, 0.0029)],
        "feature layer": [(0.9231, 0.0079), (0.8448, 0.0090), (0.2770, 0.0197), (0.9475, 0.0058)],
    },
)

TABLE_6 = _create_table(
    MEAN_CURVE_METRICS,
    {
        "softmax": [(0.9408, 0.0029), 0.8632, 0.3743],
        "softmax, bias 5": [(0.9413, 0.0054), 0.8701, 0.2653],
        "softmax, bias 10": [(0.9429, 0.0014), 0.8743, 0.1751],
        "softmax, bias 20": [(0.9426, 0.0016), 0.8737, 0.1823],
        "softmax, bias 50": [(0.9402, 0.0143), 0.8688, 0.2042],
        "softmax, bias 100": [(0.8857, 0.1988), 0.8436, 0.2301],
        "feature layer": [(0.9475, 0.0058), 0.8728, 0.1950],
        "whole": [(0.9335, 0.0111), 0.8557, 0.2248],
    },
)

TABLE_7 = _create_table(
    MEAN_CURVE_METRICS,
    {
        "feature layer": [(0.9475, 0.0058), 0.8728, 0.1950],
        "all except whole": [(0.9252, 0.0042), 0.8456, 0.2639],
        "all except color_asymmetry": [(0.9478, 0.0062), 0.8743, 0.1842],
        "all except center": [(0.9413, 0.0057), 0.8583, 0.2392],
        "all except border": [(0.9465, 0.0063), 0.8715, 0.1903],
        "all except veil": [(0.9474, 0.0057), 0.8711, 0.1974],
    },
)
