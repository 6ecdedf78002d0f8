"""Check this installation: versions, devices, precisions, and training on two ranks."""

from speechlm.bin.cli import Parser, run, seconds
from speechlm.doctor import examine


def main() -> int:
    parser = Parser("doctor", __doc__)
    parser.add_argument(
        "--timeout", type=seconds, default=180, metavar="SECONDS", help="of a trial (default: 180)"
    )
    has_failed = False
    for finding in examine(parser.parse().timeout):
        print(f"{finding.status:<6}{finding.subject:<19}{finding.text}", flush=True)
        if finding.remedy:
            print(f"{'':<25}{finding.remedy}", flush=True)
        has_failed |= finding.status == "FAIL"
    return int(has_failed)


if __name__ == "__main__":
    run(main)
