"""The files of the systemd service, as they are installed."""

import re

from support.daemon import run_program


def test_the_units_groups_are_made_where_they_are_missing(build_dir, tmp_path):
    run_program("cmake", "--install", build_dir, "--component", "service", "--prefix", tmp_path)
    unit = (tmp_path / "lib/systemd/system/lockstep.service").read_text()
    (needed,) = re.findall(r"^SupplementaryGroups=(.*)", unit, re.MULTILINE)
    made = re.findall(r"^g (\w+) -$", (tmp_path / "lib/sysusers.d/lockstep.conf").read_text(), re.MULTILINE)
    assert set(made) == set(needed.split()) - {"video"}  # which every system has
