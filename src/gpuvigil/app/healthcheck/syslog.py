"""Where the health check's words go. slurmd keeps little of what it prints."""

import logging
import os
import sys
from logging.handlers import SysLogHandler

from gpuvigil.formats.text import printable


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def log_to_syslog(and_stdout: bool) -> None:
    """Only trouble and actions go to syslog: a check may run every few seconds."""
    socket = os.environ.get("GPUVIGIL_HEALTHCHECK_SYSLOG") or "/dev/log"
    syslog = SysLogHandler(socket, SysLogHandler.LOG_DAEMON)
    syslog.ident = "gpuvigil-healthcheck: "
    syslog.setLevel(logging.WARNING)
    handlers = [syslog, logging.StreamHandler(sys.stdout)] if and_stdout else [syslog]
    for handler in handlers:
        handler.setFormatter(_Printable())
    # A host need not have a syslog.
    logging.raiseExceptions = False
    logging.basicConfig(level=logging.INFO, handlers=handlers)
    # The agent's log tells of changes, and to a process that has just begun, everything is one.
    logging.getLogger("gpuvigil.node.agent.change_log").disabled = True
