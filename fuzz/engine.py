"""One fuzzing process: `python -m fuzz.engine TARGET SECONDS [libFuzzer's arguments]`.

libFuzzer's own limits go by the wall clock, so a busy machine would shorten the run and make slow
inputs of quick ones. These go by CPU time.
"""

import logging
import signal
import sys

import atheris

with atheris.instrument_imports(include=["gpuvigil"]):
    from fuzz.targets import TARGETS

SLOWEST_INPUT = 10


def main(name, seconds, *arguments):
    logging.disable()
    check = TARGETS[name].check

    # libFuzzer would take what the check returns for an instruction.
    def test(data):
        signal.setitimer(signal.ITIMER_VIRTUAL, SLOWEST_INPUT)
        check(data)

    signal.signal(signal.SIGVTALRM, too_slow)
    # On SIGUSR1, libFuzzer prints its totals and exits 0.
    signal.signal(signal.SIGPROF, lambda *_: signal.raise_signal(signal.SIGUSR1))
    signal.setitimer(signal.ITIMER_PROF, int(seconds))
    atheris.Setup([name, *arguments], test)
    atheris.Fuzz()


def too_slow(*_):
    # Not an Exception, which a parser might catch.
    raise SystemExit(f"one input took {SLOWEST_INPUT} s of CPU")


if __name__ == "__main__":
    main(*sys.argv[1:])
