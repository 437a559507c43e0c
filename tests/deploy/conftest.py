import gzip
import json
import secrets
import uuid

import pytest

from infra import services
from tests.deploy.support import require_tool, run_tool


def write_kubeconfig(path, port, token):
    cluster = {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}
    entries = {"clusters": {"cluster": cluster}, "users": {"user": {"token": token}}}
    entries["contexts"] = {"context": {"cluster": "it", "user": "it"}}
    path.touch(0o600)
    path.write_text(json.dumps({"current-context": "it"} | {key: [{"name": "it"} | entries[key]] for key in entries}))
    return str(path)


@pytest.fixture(scope="session")
def api_port(real_data, tmp_path_factory):
    """A real API server with the operators' resources, but no controller. KUBECONFIG names its administrator."""
    home, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(16)
    store, peers, port = (
        f"http://127.0.0.1:{services.find_free_port()}",
        services.find_free_port(),
        services.find_free_port(),
    )
    (home / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    run_tool("openssl", "genrsa", "-out", home / "key", 2048)
    etcd = [f"--data-dir={home}/etcd", f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
    etcd += [f"--listen-peer-urls=http://127.0.0.1:{peers}", "--unsafe-no-fsync"]
    api = f"""--etcd-servers={store} --cert-dir={home} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
        --secure-port={port} --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24
        --service-account-key-file={home}/key --service-account-signing-key-file={home}/key
        --service-account-issuer=https://localhost --token-auth-file={home}/tokens.csv --authorization-mode=RBAC
        --shutdown-watch-termination-grace-period=1s""".split()

    def is_ready():
        return not run_tool("kubectl", "get", "--raw=/readyz", check=False).returncode

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", write_kubeconfig(home / "admin", port, token))
        patch.setenv("KUBECACHEDIR", str(home / "cache"))
        with (
            services.run_process(
                [require_tool("etcd"), *etcd], {}, home / "etcd.log", lambda: services.is_responding(f"{store}/health")
            ),
            services.run_process([require_tool("kube-apiserver"), *api], {}, home / "api.log", is_ready),
        ):
            for file in (real_data.parent / "crds").glob("*.yaml.gz"):
                run_tool(
                    "kubectl", "apply", "--server-side", "-f", "-", input=gzip.decompress(file.read_bytes()).decode()
                )
            run_tool("kubectl", "wait", "crd", "--all", "--for=condition=Established")
            yield port


@pytest.fixture
def namespace(api_port):
    """A new namespace that enforces the restricted Pod Security level."""
    name = f"test-{uuid.uuid4().hex[:8]}"
    run_tool("kubectl", "create", "namespace", name)
    run_tool(
        "kubectl",
        "label",
        "namespace",
        name,
        *(f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")),
    )
    run_tool("kubectl", "-n", name, "create", "serviceaccount", "default")
    return name
