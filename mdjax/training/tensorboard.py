"""Training curves for TensorBoard."""

from pathlib import Path

from mdjax.system import hosts


def write_curves(directory: Path, history: list[dict[str, float]]) -> None:
    """Replaces the event files in `directory`, because a resumed run may repeat an epoch."""
    if not (history and hosts.is_primary_host()):
        return
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.summary import scalar

    directory.mkdir(parents=True, exist_ok=True)
    for path in directory.glob("events.out.tfevents.*"):
        path.unlink()
    writer = EventsWriter(str(directory.absolute() / "events"))
    for epoch, metrics in enumerate(history, 1):
        for name, value in metrics.items():
            tag = name.replace("_", "/") if name.startswith("train") else f"validation/{name}"
            writer.write_event(Event(step=epoch, summary=scalar(tag, value)))
    writer.close()
