from pathlib import Path

import pytest

from gpuvigil.config.agent import AgentConfig
from gpuvigil.config.fleet import Config
from gpuvigil.config.load import defaults, load


def test_a_flag_reaches_each_section_that_has_it_and_no_other():
    flags = {"grace": 7.0, "prometheus": "p:9090", "prometheus_ca_file": Path("a"), "hold": None}
    config = load(Config, flags)
    assert (config.detection.grace, config.repair.timeouts.grace) == (7, 7)
    assert (config.prometheus.url, config.prometheus.ca_file) == ("p:9090", Path("a"))
    assert (config.scrape.access.ca_file, config.quarantine.hold) == (None, 300)


def test_zero_is_a_value():
    assert load(Config, {"hold": 0.0}).quarantine.hold == 0


@pytest.mark.parametrize("kind", [Config, AgentConfig])
def test_sections_that_share_a_flag_share_its_default(kind):
    assert load(kind, defaults(kind)) == kind()
