from mdjax.cli import run_process

run_process()
