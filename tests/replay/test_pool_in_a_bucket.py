"""A pool saved to a moto server on loopback, and restored by another process."""

import subprocess
import sys

from support import dataset

SCRIPT = """
import hashlib, sys, visionmill as vm

data, file, role = sys.argv[1:]
pool = vm.ReplayPool(vm.open(data), vm.Recipe.named("night", size=256), size=24, max_steps=1)

def step():
    drawn = pool.draw(5)
    drawn.states[:, 2] += 1
    drawn.states[0, 1] = 1
    pool.put(drawn, drawn.images * 1.5, drawn.states)
    arrays = drawn.images, drawn.states, drawn.noise, drawn.labels
    print(drawn.keys, hashlib.sha1(b"".join(a.tobytes() for a in arrays)).hexdigest())

if role == "save":
    step(), step()
    pool.save(file)
else:
    pool.load(file)
for _ in range(6):
    step()
print(pool.stats())
"""


def test_another_process_goes_on_from_a_bucket(bucket, tmp_path):
    call = [sys.executable, "-c", SCRIPT, dataset(tmp_path / "data"), f"s3://{bucket.name}/a é/p"]
    unbroken, restored = (
        subprocess.check_output([*call, role]).splitlines() for role in ("save", "load")
    )
    assert len(restored) == 7 and unbroken[2:] == restored
