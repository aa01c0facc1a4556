"""Whether tiles of `wgmma` could stand beside those of `mma.sync` and keep the bits."""

from kit.host import Host, ProgramFailed
from kit.results import Skipped

NO_WGMMA = 77


def run(host: Host) -> None:
    host.need_card()
    try:
        for record in host.records("probe_wgmma"):
            host.results.add(**record)
    except ProgramFailed as error:
        if error.status == NO_WGMMA:
            raise Skipped("needs a card of compute capability 9.0") from error
        raise
