"""A round trip through a real Label Studio on loopback: `make label-studio`.

LABEL_STUDIO is the path of its executable. Each test saves the server's exports in `tmp_path`.
"""

import json
import os
import socket
import subprocess
import time
from pathlib import Path
from urllib.error import URLError
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from cj_lightning import Corrections
from tests.review import samples
from tests.review.samples import CLASS_NAMES, SPECIAL_CLASS_NAMES, get_labels

pytestmark = pytest.mark.skipif("LABEL_STUDIO" not in os.environ, reason="run make label-studio")

USER, SECRET = "test@example.com", "only-for-this-test"
STARTUP_TIMEOUT_SECONDS = 600
DISABLED_TELEMETRY = {
    "COLLECT_ANALYTICS": "false",
    "LATEST_VERSION_CHECK": "false",
    "SENTRY_DSN": "",
    "FRONTEND_SENTRY_DSN": "",
}
FILENAME_BY_FORMAT = {"JSON": "export.json", "JSON_MIN": "export-min.json", "CSV": "export.csv"}


class LabelStudioClient:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"

    def send_request(self, path, body=None):
        headers = {"Authorization": f"Token {SECRET}", "Content-Type": "application/json"}
        request = Request(self.url + path, None if body is None else json.dumps(body).encode(), headers)
        with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
            return response.read()

    def import_tasks(self, paths):
        """Create a project, and return its id and its tasks."""
        config = Path(paths["config"]).read_text("utf-8")
        project = json.loads(self.send_request("/api/projects", {"title": "Suspects", "label_config": config}))["id"]
        tasks = json.loads(Path(paths["tasks"]).read_text())
        result = json.loads(self.send_request(f"/api/projects/{project}/import?return_task_ids=true", tasks))
        assert result["task_count"] == result["prediction_count"] == len(tasks)
        return project, [task | {"id": id} for task, id in zip(tasks, result["task_ids"], strict=True)]

    def add_annotation(self, task, *, cancelled=False, **choices):
        (suggestion,) = task["predictions"][0]["result"]
        result = [suggestion | {"from_name": name, "value": {"choices": [choice]}} for name, choice in choices.items()]
        self.send_request(
            f"/api/tasks/{task['id']}/annotations",
            {"result": result or [suggestion], "was_cancelled": cancelled},
        )

    def download_exports(self, project, output_directory):
        for export_format, name in FILENAME_BY_FORMAT.items():
            (output_directory / name).write_bytes(
                self.send_request(f"/api/projects/{project}/export?exportType={export_format}&download_all_tasks=true")
            )
            yield output_directory / name


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    data_directory = tmp_path_factory.mktemp("server")
    command = [
        os.environ["LABEL_STUDIO"],
        "start",
        "--no-browser",
        "--internal-host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    command += ["--username", USER, "--password", SECRET, "--user-token", SECRET, "--enable-legacy-api-token"]
    environment = os.environ | DISABLED_TELEMETRY | {"LABEL_STUDIO_BASE_DATA_DIR": str(data_directory)}
    with (data_directory / "log").open("w") as log:
        process = subprocess.Popen(command, env=environment, cwd=data_directory, stdout=log, stderr=log)
    try:
        server = LabelStudioClient(port)
        for _ in range(STARTUP_TIMEOUT_SECONDS):
            assert process.poll() is None, (data_directory / "log").read_text()
            try:
                server.send_request("/health")
                break
            except URLError:
                time.sleep(1)
        yield server
    finally:
        process.kill()
        process.wait()


def test_each_annotation_type_round_trips(server, tmp_path):
    report, _, _ = samples.make_special_text_case()
    project, tasks = server.import_tasks(report.to_label_studio(tmp_path, preview=lambda id: f"Text of {id}", limit=8))
    accepted, duplicated, changed, dollar, named_drop, dropped, skipped, _unanswered = tasks
    for task in (accepted, duplicated, duplicated):
        server.add_annotation(task)
    server.add_annotation(changed, label="007")
    server.add_annotation(dollar, label="#6")
    server.add_annotation(named_drop, label="drop")
    server.add_annotation(dropped, label="NA", action="drop")
    server.add_annotation(skipped, cancelled=True)
    labels = [accepted["data"]["suggested_label"], duplicated["data"]["suggested_label"], 2, 6, 7, "drop"]
    expected = {task["data"]["sample_id"]: label for task, label in zip(tasks, labels, strict=False)}
    (tmp_path / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    for path in server.download_exports(project, tmp_path):
        table = Corrections.load(path, SPECIAL_CLASS_NAMES).table
        assert dict(zip(table["id"].astype(str), table["label"], strict=True)) == expected, path.name


@pytest.mark.parametrize(
    ("make_case", "label_key"),
    [(samples.make_multiclass_case, 1), (samples.make_token_case, "labels"), (samples.make_multilabel_case, 1)],
)
def test_accepting_all_suggestions_restores_true_labels(server, tmp_path, make_case, label_key):
    report, dataset, true_labels = make_case()
    project, tasks = server.import_tasks(report.to_label_studio(tmp_path, dataset))
    for task in tasks:
        server.add_annotation(task)
    for path in server.download_exports(project, tmp_path):
        assert get_labels(Corrections.load(path, CLASS_NAMES).apply(dataset), label_key) == true_labels.tolist(), (
            path.name
        )


@pytest.mark.parametrize(
    "make_case", [samples.make_multiclass_case, samples.make_special_text_case, samples.make_segmentation_case]
)
def test_browser_submit_uses_preselected_choice(server, browser, tmp_path, make_case):
    report, dataset, _ = make_case()
    preview_options = (
        {"preview": lambda id: dataset[0]["text"]}
        if make_case is samples.make_special_text_case
        else {"dataset": dataset}
    )
    project, (task,) = server.import_tasks(report.to_label_studio(tmp_path, limit=1, **preview_options))
    page = browser.new_page()
    page.set_default_timeout(60_000)
    page.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
    page.goto(f"{server.url}/user/login")
    page.fill("#email", USER)
    page.fill("#password", SECRET)
    page.click("form button[type=submit]")
    page.wait_for_url(lambda url: "/user/login" not in url)
    page.goto(f"{server.url}/projects/{project}/data")  # a direct link to a task sometimes loses its prediction
    page.get_by_text("Label All Tasks").click()
    page.locator("input[name]:checked").first.wait_for(state="attached")
    page.screenshot(path=tmp_path / "task.png")
    with page.expect_response(lambda response: "/annotations" in response.url):
        page.get_by_role("button", name="Submit").first.click()
    page.close()
    expected = "relabel" if report.task == "segmentation" else task["data"]["suggested_label"]
    for path in server.download_exports(project, tmp_path):
        assert Corrections.load(path).table["label"].tolist() == [expected], path.name
