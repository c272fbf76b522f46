"""One rank's part in the doctor's checks. All take the same turns, whatever each one finds."""

from pathlib import Path

import torch

from snakelm.core.errors import UserError
from snakelm.core.ranks import host_name
from snakelm.doctor import network
from snakelm.doctor.deadline import deadline, this_rank
from snakelm.doctor.devices import EXCLUDE_NODE, open_device
from snakelm.doctor.kernel_timing import measure_kernels
from snakelm.doctor.options import DoctorOptions
from snakelm.doctor.peers import Peers
from snakelm.doctor.precisions import (
    check_flash_attn,
    describe_compiling,
    describe_precisions,
    find_slowest,
    try_precisions,
)
from snakelm.doctor.software import check_software
from snakelm.doctor.storage import check_folder
from snakelm.hardware.diagnosis import (
    Device,
    Diagnosis,
    Finding,
    RankResult,
    failure,
    first_line,
    warning,
)
from snakelm.parallel.kernel_choice import choose_kernels

_SICK_DEVICE = f"The device or its driver is at fault. {EXCLUDE_NODE}"


def check_this_rank(options: DoctorOptions) -> Diagnosis:
    peers = Peers(options.folders[0], options.timeout_seconds)
    diagnosis = _Checks(options, peers).run()
    peers.leave()
    return diagnosis


class _Checks:
    def __init__(self, options: DoctorOptions, peers: Peers) -> None:
        self.options, self.peers, self.diagnosis = options, peers, Diagnosis()

    def run(self) -> Diagnosis:
        self.diagnosis.versions, findings = check_software()
        self.note(self.peers.pool(findings))
        self.storage()
        if opened := self.device():
            self.precisions(*opened)
            self.collectives(opened[0])  # last, since they are the likeliest to hang
        return self.diagnosis

    def note(self, findings: list[Finding]) -> None:
        self.diagnosis.findings += findings
        self.options.show(findings)

    def storage(self) -> None:
        names = [str(folder) for folder in self.options.folders]
        for folder in map(Path, dict.fromkeys(self.peers.gather(list[str], names)[0])):  # rank 0's
            storage, findings = check_folder(self.peers, folder)
            self.diagnosis.storage += [storage] if storage else []
            self.note(findings)

    def device(self) -> tuple[torch.device, Device] | None:
        """This rank's, if all ranks have one of the same type."""
        peers = self.peers
        with deadline(peers.timeout_seconds, "opening its device", _SICK_DEVICE):
            opened, findings = open_device(self.options.run.train.device)
        self.note(peers.pool(findings))
        if not all(peers.gather(bool, opened is not None)) or opened is None:
            return None
        devices = peers.gather(Device, opened[1])
        remedy = (
            "Give the node class one kind of node, by `partition` or `exclude` in the site file."
        )
        if len({device.type for device in devices}) > 1:
            self.note([failure("device", "the ranks have different types of device", remedy)])
            return None
        if len({device.name for device in devices}) > 1:
            self.note([warning("device", "the ranks have different models of device", remedy)])
        return opened

    def precisions(self, device: torch.device, facts: Device) -> None:
        peers, diagnosis = self.peers, self.diagnosis
        try:
            with deadline(peers.timeout_seconds, "trying its arithmetic", _SICK_DEVICE):
                trials = try_precisions(self.options.run, device)
                kernels = None
                if flops := trials.gemm_flops.get(trials.chosen.precision):
                    chosen = choose_kernels(self.options.run, device)  # tf32 is a switch
                    kernels = measure_kernels(device, chosen.precision, chosen.attention, flops)
        except RuntimeError as error:  # after some errors, a device refuses every later call
            raise UserError(
                f"{this_rank()} failed at arithmetic: {first_line(error)}. {_SICK_DEVICE}"
            ) from None
        own = RankResult(
            rank=peers.rank,
            host=host_name(),
            device=facts,
            gemm_flops=trials.gemm_flops,
            attention=trials.attention,
            grouped_matmul=trials.grouped_matmul,
            kernels=kernels,
        )
        diagnosis.ranks = peers.gather(RankResult, own)
        if "dtk" in diagnosis.versions:
            trials.findings += check_flash_attn(trials, device)
        compiling = describe_compiling(self.options.run.train.compile, device)
        faults = peers.pool([compiling, *trials.findings])
        self.note([*describe_precisions(diagnosis.ranks, trials.chosen), *faults])
        precision = trials.chosen.precision
        if peers.size > 1 and all(precision in rank.gemm_flops for rank in diagnosis.ranks):
            diagnosis.slowest_rank, finding = find_slowest(diagnosis.ranks, precision)
            self.note([finding])

    def collectives(self, device: torch.device) -> None:
        if self.peers.size == 1:
            return
        with network.process_group(self.peers, device):
            self.diagnosis.within_node, findings = network.reduce_within_nodes(self.peers, device)
            self.note(findings)
            self.diagnosis.between_nodes, findings = network.reduce_between_nodes(
                self.peers, device
            )
            self.note(findings)
