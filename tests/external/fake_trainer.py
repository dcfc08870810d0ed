"""Stands in for the Object Detection API's scripts: `fake_trainer.py ROLE [NAME=value]...`."""

import glob
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

role, given = sys.argv[1], dict(each.split("=", 1) for each in sys.argv[2:])
notes = Path(os.environ["NOTES"])
print(f"{role} says hello")

offspring = []
if "offspring" in given:  # a daemon that leaves its session, and is orphaned at once
    stubborn = "signal.signal(15, signal.SIG_IGN); " * (given["offspring"] == "stubborn")
    daemon = (
        f"import os, signal, time; {stubborn}os.fork() and os._exit(0); os.setsid(); "
        "print(os.getpid(), flush=True); time.sleep(200)"
    )
    first = subprocess.Popen([sys.executable, "-S", "-c", daemon], stdout=subprocess.PIPE)
    offspring.append(int(first.stdout.readline()))

note = {"pids": [os.getpid(), *offspring], "given": given, "environment": dict(os.environ)}
folder = Path(given.get("out", "."))
if role == "train":
    paths = re.findall(
        r'(?:_path|fine_tune_checkpoint): "(.*)"', Path(given["pipeline"]).read_text()
    )
    note["sizes"] = [[os.path.getsize(f) for f in sorted(glob.glob(f"{p}*"))] for p in paths]
    note["found"] = sorted(os.listdir(folder))
    for step in filter(None, given.get("steps", "").split(",")):
        for ending in ("data-00000-of-00001", "meta", "index"):
            (folder / f"model.ckpt-{step}.{ending}").write_text(f"weights of {step}")
    (folder / "model.ckpt-999999.data-00000-of-00001").write_text("cut off")
elif role == "export":
    assert not os.listdir(folder)
    weights = Path(given["checkpoint"] + ".data-00000-of-00001").read_text()
    (folder / "frozen_inference_graph.pb").write_text(weights)
(notes / f"{role}.tmp").write_text(json.dumps(note))
(notes / f"{role}.tmp").replace(notes / f"{role}.json")

for _ in range(4000 * ("until" in given)):
    if (notes / given["until"]).exists():
        break
    time.sleep(0.02)
if given.get("status") == "killed":
    os.kill(os.getpid(), signal.SIGKILL)
print(f"{role} says goodbye")
sys.exit(int(given.get("status", 0)))
