"""A plugin whose op holds a worker up in mid-chunk, when files in $SIGNALS say so."""

import os
import time
from pathlib import Path

import visionmill as vm


def hold_if_told():
    signals = Path(os.environ["SIGNALS"])
    if not (order := signals / "hold").exists():
        return
    import ray

    node, held = ray.get_runtime_context().get_node_id(), signals / "held"
    with (signals / "calls").open("a") as calls:
        calls.write(".")
        is_midway = calls.tell() > 5
    if is_midway and order.read_text() in (node, "any"):
        held.touch()
        time.sleep(600)
    while is_midway and not held.exists():  # so that the next chunk goes to the other node
        time.sleep(0.05)


class Hold(vm.ops.PixelOp):
    @staticmethod
    def apply(image):
        hold_if_told()
        return 255 - image
