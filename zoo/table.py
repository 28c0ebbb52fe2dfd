"""Prints the zoo's table from a JSON report, and exits 1 at 1% of false alarms or more.

python zoo/table.py report.json
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

# Failures that were looked into and are true: (case, mode, code). See docs/figures.md.
TRUE_FAULTS = {("mobilenet_v3_small", "fp16", "flushed-to-zero")}


def is_false_alarm(result):
    causes = {(result["case"], result["mode"], each["code"]) for each in result["findings"][:1]}
    return result["outcome"] in ("failed", "error") and not causes & TRUE_FAULTS


def is_inconclusive(result):
    return any(finding["code"] == "inconclusive" for finding in result["findings"])


def main(report):
    results = json.loads(Path(report).read_text())["results"]
    judged = [result for result in results if result["outcome"] != "skipped"]
    by_file = defaultdict(list)
    for result in judged:
        by_file[Path(result["id"].partition("::")[0]).name].append(result)
    print("| File | Architectures | Checks | Inconclusive | Failures | False alarms |")
    print("|---" * 6 + "|")
    for file, found in by_file.items():
        names = ", ".join(dict.fromkeys(result["case"] for result in found))
        failures = sum(result["outcome"] in ("failed", "error") for result in found)
        doubts, alarms = sum(map(is_inconclusive, found)), sum(map(is_false_alarm, found))
        print(f"| {file} | {names} | {len(found)} | {doubts} | {failures} | {alarms} |")
    alarms = list(filter(is_false_alarm, judged))
    for result in alarms:
        print(f"\n{result['id']}: {result['reason']}")
    print(f"\n{len(alarms)} false alarms in {len(judged)} checks")
    return len(alarms) >= 0.01 * len(judged) or any(r["outcome"] == "error" for r in alarms)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
