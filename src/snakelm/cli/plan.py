"""`snakelm plan`."""

from pathlib import Path
from typing import Annotated

import typer

from snakelm.cli.options import DataDir, Overrides
from snakelm.core.errors import UserError

_MOST_DEVICES = 2**17


def _count(text: str) -> object:
    return typer.Option(min=1, max=_MOST_DEVICES, metavar="N", help=text)


def _file(text: str) -> object:
    return typer.Option(metavar="FILE", help=f"{text}. By default, the one in results/RUN.")


def plan(
    context: typer.Context,
    run_name: Annotated[str, typer.Argument(metavar="RUN", help="A run's name, or a run file.")],
    device: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="One of config/devices.yaml, or cpu. Else the site's."),
    ] = None,
    overrides: Overrides = None,
    search: Annotated[bool, typer.Option("--search", help="Rank the settings that fit.")] = False,
    nodes: Annotated[int | None, _count("To search for. By default, the run's own.")] = None,
    devices: Annotated[int | None, _count("To search for, instead of --nodes.")] = None,
    devices_per_node: Annotated[int | None, _count("By default, the site's.")] = None,
    top: Annotated[int, _count("How many of the search's results to give.")] = 10,
    gemm_profile: Annotated[Path | None, _file("A GEMM profile of that device")] = None,
    doctor: Annotated[Path | None, _file("What `snakelm doctor --out` wrote there")] = None,
    uncalibrated: Annotated[
        bool, typer.Option("--uncalibrated", help="Leave out the step times of earlier runs.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    data_dir: DataDir = Path("data"),
) -> None:
    """Predict a run's memory, speed and disk use, or search for a better layout."""
    import orjson

    from snakelm.checkpoint.sizing import find_run_file
    from snakelm.config import RunFolder
    from snakelm.config.site import SITE_FILE, load_site
    from snakelm.data.store import DataStore
    from snakelm.hardware.table import find_device
    from snakelm.plan import search as searching
    from snakelm.plan.machine import find_machine
    from snakelm.plan.planner import plan_run
    from snakelm.plan.text import describe_plan, describe_search
    from snakelm.steps.run_file import load_whole_run

    if (nodes or devices) and (not search or (nodes and devices)):
        raise UserError(
            "give one of --nodes and --devices, with --search. To plan another layout, use "
            "--set parallel.data=N."
        )
    file, site = find_run_file(run_name), load_site()
    store = DataStore(site.data_folder if data_dir == Path("data") else data_dir)
    folder = RunFolder(file.parent if file.name == "config.yaml" else Path("results", file.stem))
    # `--set a=1 b=2` leaves b=2 among the extra arguments.
    run = load_whole_run(file, [*(overrides or []), *context.args], store, folder)
    placed = site.nodes[site.device_class(folder.name)]
    if (device := device or placed.device) is None:
        raise UserError(f"name the device with --device, or in a class of nodes in {SITE_FILE}")
    if placed.device and (known := find_device(device)) and known == find_device(placed.device):
        devices_per_node = devices_per_node or placed.count
    machine = find_machine(
        device, folder, per_node=devices_per_node, profile=gemm_profile, doctor=doctor
    )
    if not uncalibrated:
        machine = machine.with_earlier_runs(store)
    if nodes:
        if (per_node := machine.holding(run).device.per_node) is None:
            raise UserError("on CPUs, give --devices for the ranks, or else --devices-per-node too")
        devices = nodes * per_node

    planned = plan_run(run, machine, store)
    found = searching.search(run, machine, devices, store, top) if search else None
    if as_json:
        values = planned.model_dump() | ({"search": found.model_dump()} if found else {})
        print(orjson.dumps(values, option=orjson.OPT_INDENT_2).decode())
    elif found:
        print(describe_plan(planned), describe_search(found), sep="\n\n")
    else:
        hint = "\n\n--search ranks the settings that fit." * bool(
            planned.problems or planned.advice
        )
        print(describe_plan(planned) + hint)
