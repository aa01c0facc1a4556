"""What the comparison has measured. A run replaces only the entries that it measures again."""

from typing import Any

from bench.harness import Bench
from bench.peer import ik
from bench.peer.chart import draw_chart
from bench.peer.modes import IK
from support.files import read_json, write_json


class Results:
    def __init__(self, bench: Bench) -> None:
        assert bench.peer
        self._stem = bench.peer.save or bench.log_dir / "peer"
        setting: dict[str, Any] = {"setting": bench.setting, "threads": bench.thread_count}
        self.saved: dict[str, Any] = {**setting, "versions": {}, "speed": {}, "quality": {}}
        if (path := self._stem.with_suffix(".json")).exists():
            earlier = read_json(path)
            if setting.items() <= earlier.items():
                self.saved |= earlier
            else:
                print(f"  {path} is of another model, machine or flags, and will be replaced", flush=True)
        self.versions: dict[str, str] = self.saved["versions"]
        # By mode and load. An entry has the peers' rounds too, since only figures of a round are divided.
        self.speed: dict[str, dict[str, Any]] = self.saved["speed"]
        self.quality: dict[str, dict[str, Any]] = self.saved["quality"]  # By server.
        if bench.peer.ik_version or IK not in self.versions:
            self.versions[IK] = ik.version(bench)

    def save(self) -> None:
        write_json(self._stem.with_suffix(".json"), self.saved)
        if self.speed:
            self._stem.with_suffix(".svg").write_text(draw_chart(self.saved))
