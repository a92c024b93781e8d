"""`mdjax train` in child processes, which can be killed, limited and joined as hosts."""

import logging
import multiprocessing
import os
import re
import resource
import signal
import sys
from collections import Counter

import jax

import mdjax
from mdjax.data import store
from mdjax.system.console import install_log_handler
from mdjax.training import config_trainer, preemption
from tests.support.training import COMMITTEE_CONFIG, train

CONFIG = COMMITTEE_CONFIG | {"classifiers": COMMITTEE_CONFIG["classifiers"][:1]}
FIRST_STAGE, LAST_STAGE = "setup", "model and report"

# Forking from a process that has imported everything, and computed nothing, saves ten seconds each time.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [__name__, "mdjax.commands.train", "orbax.checkpoint", "sklearn.metrics", "tensorflow", "tensorboardX"]
)


class Child:
    def __init__(self, function, *arguments, **options):
        self._pipe, child_pipe = _context.Pipe()
        cache_directory = os.environ["JAX_COMPILATION_CACHE_DIR"]
        self._process = _context.Process(
            target=_run_in_child, args=(child_pipe, cache_directory, function, arguments, options), daemon=True
        )
        self._process.start()
        child_pipe.close()

    def result(self):
        """Returns the function's result, the message of its `InputError`, or the signal that ended it."""
        try:
            assert self._pipe.poll(300), "The child hangs."
            return self._pipe.recv()
        except EOFError:
            self._process.join()
            assert self._process.exitcode < 0, "The child failed."
            return signal.Signals(-self._process.exitcode)
        finally:
            self._process.kill()


def _run_in_child(pipe, cache_directory, function, arguments, options):
    jax.config.update("jax_compilation_cache_dir", cache_directory)
    try:
        pipe.send(function(*arguments, **options))
    except mdjax.InputError as error:
        pipe.send(str(error))


def train_with_fault_injection(data, output_directory, *, at=None, fault=None, host=None):
    """Returns the number of events in each stage: training steps, and operations on files in `output_directory`.

    `at` is a stage and an event count, at which the process calls `fault`.
    """
    if host:
        os.environ["JAX_COORDINATOR_BIND_ADDRESS"] = host[0]
        mdjax.join_hosts(*host)
    install_log_handler()
    event_counts, stages = Counter(), [FIRST_STAGE]
    compute_learning_rate, save_model = config_trainer.compute_learning_rate, mdjax.Model.save

    def record_event():
        event_counts[stages[-1]] += 1
        if at == (stages[-1], event_counts[stages[-1]]):
            fault()

    def record_file_operation(event, arguments):
        if event in ("open", "os.rename", "os.mkdir", "os.remove") and str(output_directory) in str(arguments[0]):
            record_event()

    def record_message(record):
        if match := re.match(r"(?:Training|Computing) (?!on )(.+?)(?: for |\.$)", record.getMessage()):
            stages.append(match[1])

    def record_step(settings, fraction_done):
        stages.append(f"{type(settings).__name__.removesuffix('Config').lower()} steps")
        record_event()
        return compute_learning_rate(settings, fraction_done)

    def record_save(model, target):
        stages.append(LAST_STAGE)
        save_model(model, target)

    handler = logging.Handler()
    handler.emit = record_message
    logging.getLogger("mdjax").addHandler(handler)
    sys.addaudithook(record_file_operation)
    config_trainer.compute_learning_rate, mdjax.Model.save = record_step, record_save
    store.BLOCK_SIZE, preemption.CHECKPOINT_INTERVAL_SECONDS, preemption.HOST_SYNC_INTERVAL_STEPS = 16, 0, 1
    train(CONFIG, data, output_directory)
    return event_counts


def send_sigkill():
    os.kill(os.getpid(), signal.SIGKILL)


def send_sigterm():
    os.kill(os.getpid(), signal.SIGTERM)


def simulate_full_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, resource.RLIM_INFINITY))
