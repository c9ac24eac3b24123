"""What a probe finds in NVIDIA's images, and how the kubelet runs it."""

import re
import shutil


def image_with(folder, **programs):
    """The variables of a container whose PATH has bash, these scripts, and nothing else."""
    folder.mkdir()
    (folder / "bash").symlink_to(shutil.which("bash"))
    for name, script in programs.items():
        (folder / name).write_text(script)
        (folder / name).chmod(0o755)
    return {"PATH": str(folder)}


def as_the_kubelet_expands(command, variables):
    def expand(match):
        return variables.get(match[1], match[0]) if match[1] else "$"

    return [re.sub(r"\$\$|\$\(([^)]+)\)", expand, word) for word in command]
