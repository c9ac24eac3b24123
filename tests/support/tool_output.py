"""Output in the layouts of dcgmi, nccl-tests and nvbandwidth, with figures of our own."""

import json

H100 = "NVIDIA H100 80GB HBM3"


def nccl(*hosts, speed=460.0, top=30, wrong="0", model=H100, ratio=1.75, more=""):
    """Eight ranks on each host. `wrong` is the count at 64 MiB. `more` follows each half row."""
    lines = ["# nThread 1 nGpus 1 minBytes 1 maxBytes 2 step: 2(factor) iters: 20", "#"]
    lines += [
        f"#  Rank {rank:2} Group  0 Pid 4242 on {host} device  {rank % 8} [0000:1b:00] {model}"
        for rank, host in enumerate(host for host in hosts for _ in range(8))
    ]
    half = "time  algbw  busbw  #wrong" + ("  i_min  i_max" if more else "")
    lines += [f"#  size  count  type  redop  root  {half}  {half}"]
    for power in range(24, top + 1):
        bus = speed * min(1, power / 30)
        count = wrong if power == 26 or wrong == "N/A" else "0"
        half = f"1234.5  {bus / ratio:.2f}  {bus:.2f}  {count}{more}"
        lines.append(f"  {1 << power}  {1 << power - 2}  float  sum  -1  {half}  {half}")
    footer = "0 OK" if wrong in ("0", "N/A") else "8 FAILED"
    lines += [f"# Out of bounds values : {footer}", "# Avg bus bandwidth    : 61.5", "#", ""]
    return "\n".join(lines)


def matrix(speed, gpus=8):
    """`speed` gives the figure for two GPUs."""
    return [["N/A" if a == b else f"{speed(a, b):.2f}" for b in range(gpus)] for a in range(gpus)]


def nvbandwidth(rows, as_json=False, host="gpu-a"):
    is_host = len(rows) == 1
    name = "host_to_device_memcpy_ce" if is_host else "device_to_device_memcpy_read_ce"
    title = f"memcpy CE {'CPU' if is_host else 'GPU'}(row) -> GPU(column) bandwidth (GB/s)"
    gpus = [f"{index}: {H100} (00000000:1b:00)" for index in range(len(rows[0]))]
    if as_json:
        case = {"name": name, "status": "Passed", "bandwidth_description": title}
        run = {"GPU Device list": [f"{it}: ({host})" for it in gpus]}
        run["testcases"] = [case | {"bandwidth_matrix": rows}]
        return json.dumps({"nvbandwidth": run}, indent="\t") + "\n"
    lines = ["nvbandwidth Version: v0.8", "NOTE: figures vary", *(f"Device {it}" for it in gpus)]
    lines += ["", f"Running {name}.", title, "   ".join(map(str, range(len(gpus))))]
    lines += [f" {index}   {'   '.join(row)}" for index, row in enumerate(rows)]
    return "\n".join((*lines, "", f"SUM {name} 1.00", ""))


def warning(number, severity, category, text="some words"):
    return {"error_id": number, "error_severity": severity, "error_category": category} | {
        "warning": text
    }


def gpu_result(index, status="Pass", *warnings):
    return {"entity_group": "GPU", "entity_id": index, "status": status} | (
        {"warnings": warnings} if warnings else {}
    )


def dcgmi(root="DCGM Diagnostic", summary=None, **results):
    """Each keyword is a test's name."""
    categories = [
        {
            "category": "Deployment" if name in ("software", "Inforom") else "Hardware",
            "tests": [
                {"name": name, "results": it} | ({"test_summary": summary} if summary else {})
            ],
        }
        for name, it in results.items()
    ]
    return json.dumps({root: {"test_categories": categories}}, indent=2) + "\n"
