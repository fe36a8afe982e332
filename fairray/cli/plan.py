"""How `check --plan` puts a plan to a reader."""

from typing import Any

from rich.filesize import decimal

from fairray.cli.progress import duration
from fairray.cli.tables import print_facts, print_lines, print_rows

COMMANDS = ("train", "study")
HOLDERS = {"driver": "for the command", "worker": "for each worker", "gpu": "on each GPU"}


def print_plan(plan: dict[str, Any]) -> None:
    totals, cache = [plan[command] for command in COMMANDS], plan["cache"]
    rows = [
        [phase, *(duration(of["phases"][phase]) if phase in of["phases"] else "" for of in totals)]
        for phase in plan["study"]["phases"]
    ]
    rows.append(["time in all", *(duration(of["seconds"]) for of in totals)])
    rows.append(["output folder", *(decimal(of["folder_bytes"]) for of in totals)])
    print_rows([f"{plan['rows']:,} rows", "train", f"study ({plan['study']['runs']} runs)"], rows)
    print()
    print_facts(
        {
            "Workers": _workers(**plan["workers"]),
            "Memory": ", ".join(
                f"{decimal(size)} {HOLDERS[of]}" for of, size in plan["memory_bytes"].items()
            ),
            "Cache": f"{decimal(cache['added_bytes'])} more in {cache['folder']}, "
            f"whose limit is {decimal(cache['limit'])}",
        }
    )
    print_lines("The times hold while the machines are as busy as they were just now.")
    print_lines(*(f"Warning: {text}" for text in plan["warnings"]))


def _workers(count: int, device: str, cores: int, nodes: list[str]) -> str:
    each = f"{'a GPU and ' * (device == 'cuda')}{cores} core{'s' * (cores > 1)}{' each' * (count > 1)}"
    return f"{count}, with {each}, on {', '.join(nodes) or 'this machine'}"
