"""`wgmma` gives the bits of `mma.sync`, so the tiles of both can share a fingerprint."""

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
