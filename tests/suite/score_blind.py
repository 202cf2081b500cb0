"""Runs `steering verify` on each port of `blind/`, which were written without sight of the checks."""

import json
import sys
import tempfile
from contextlib import redirect_stdout, suppress
from io import StringIO
from pathlib import Path

from steering.cli import app

sys.path.insert(0, str(Path(__file__).with_name("blind")))


def failures(port, selected):
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(StringIO()):
        verdict = Path(scratch, "verdict.json")
        with suppress(SystemExit):
            app(["verify", port, "--select", selected, "--fail-fast", "--json", str(verdict)])
        return [check for check in json.loads(verdict.read_text())["checks"] if check["status"] == "failed"]


if __name__ == "__main__":
    import blind_faults
    import later_faults

    ports = blind_faults.FAULTY + later_faults.FAULTY
    caught, chosen = 0, [each for each in ports if each.__name__ in sys.argv[1:]] or ports
    for faulty in chosen:
        failed = failures(f"{faulty.__module__}:{faulty.__name__}", ",".join(faulty.spoils))
        caught += bool(failed)
        found = [(check["id"], [each["conditions"] for each in check["triggers"]]) for check in failed]
        print(faulty.__name__, found or "MISSED", flush=True)
    print(f"{caught} of {len(chosen)} caught")
