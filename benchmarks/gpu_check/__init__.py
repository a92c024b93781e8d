"""Checks that training, prediction and evidence maps work on this machine's accelerator. It needs no network.

    python -m benchmarks.gpu_check --json gpu-check.json
    python -m benchmarks.gpu_check --checks predictions evidence --model RUN/model

The JSON file is rewritten after each check. A failed check stops no other, and makes the exit status 1.
"""
