import pytest

from gpuvigil.formats.credentials import without_credentials


@pytest.mark.parametrize(
    "line",
    [
        "Authorization: Basic s3cr3t",
        "sent Bearer s3cr3t-s3cr3t",
        "proxy=http://user:s3cr3t@proxy:3128",
        "https://user:a@s3cr3t@host/",
        "NGC_API_KEY=s3cr3t",
        '{"password": "two s3cr3t words"}',
        r'{"message":"got \"token\":\"s3cr3t\""}',
        "password:  s3cr3t",
        "PASSWORD \t=\ts3cr3t",
        'password="it\'s a \\" s3cr3t"',
        '{"name":"DB_PASSWORD","value":"s3cr3t"}',
        "- name: HF_TOKEN\n  value: s3cr3t",
        "https://user:a/s3cr3t@host",
        "Cookie: session=s3cr3t",
        "login --password s3cr3t",
        "-----BEGIN EC PRIVATE KEY-----\ns3cr3t\n-----END EC PRIVATE KEY-----",
        "eyJhbGciOiJSUzI1.eyJs3cr3tpc3MiOi.c2ln",
        "it said known-s3cr3t",
    ],
)
def test_a_credential_is_removed(line):
    cleaned = without_credentials(f"before\n{line}\nafter", ["known-s3cr3t", ""])
    assert "s3cr3t" not in cleaned
    assert (cleaned[:7], cleaned[-6:]) == ("before\n", "\nafter")


def test_evidence_stays():
    text = (
        'DCGM_FI_DEV_GPU_TEMP{gpu="0",pod="token-server",namespace="secret"} 41\n'
        "NVRM: Xid (PCI:0000:18:00): 79, pid=1, name=tokenizer, GPU has fallen off the bus.\n"
        "pulled nvcr.io/nvidia/driver@sha256:ab12 from https://nvcr.io/v2/ for root@host\n"
    )
    assert without_credentials(text) == text
