"""Metrics, confidence intervals, thresholds, calibration, OOD detection and image alignment. No I/O."""
