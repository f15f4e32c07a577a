"""Export of the review queue as Label Studio tasks and a labeling config."""

import json
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from cj_lightning.corrections.decisions import IDENTITY_COLUMNS
from cj_lightning.data.tasks import TaskAdapter, create_adapter
from cj_lightning.reporting.review.queue import ReviewQueue, Suspect
from cj_lightning.utilities.csv_format import parse_integer
from cj_lightning.utilities.exceptions import InvalidArgumentError
from cj_lightning.utilities.filesystem import PathLike
from cj_lightning.utilities.output_directory import write_output

_ACTION_CAPTIONS = {"drop": "Drop this sample"}
_MASK_ACTION_CAPTIONS = {"keep": "Keep the mask", "relabel": "Send for relabeling", **_ACTION_CAPTIONS}
_MIN_CLASSES_FOR_SEARCH = 30


def write_queue(queue: ReviewQueue, output_directory: PathLike, image_url: str | None) -> dict[str, str]:
    """Write tasks.json and config.xml, and return their paths. An `image_url` pattern replaces embedded images."""
    if image_url is not None and "{id}" not in image_url:
        raise InvalidArgumentError("image_url", "a pattern that contains {id}, such as /images/{id}.jpg", image_url)
    adapter = create_adapter(queue["task"], len(queue["class_names"]))
    records = [_build_task_data(queue, adapter, suspect, image_url) for suspect in queue["suspects"]]
    media_types = [key for key in ("image", "text") if any(key in data for data in records)] or ["text"]
    defaults = dict.fromkeys(media_types, "")  # Label Studio rejects a task that lacks a key of the config
    tasks = [
        {"data": defaults | data, "predictions": [_build_prediction(adapter, data, media_types[0])]} for data in records
    ]
    config = _build_config(adapter, queue["class_names"], media_types)
    return {
        "tasks": write_output(output_directory, "tasks.json", json.dumps(tasks, indent=1).encode()),
        "config": write_output(output_directory, "config.xml", config),
    }


def _build_task_data(
    queue: ReviewQueue, adapter: TaskAdapter, suspect: Suspect, image_url: str | None
) -> dict[str, Any]:
    """No key may be `id` or a control's name: they would collide in Label Studio's CSV export."""
    value_names = adapter.get_value_names(queue["class_names"])
    data: dict[str, Any] = {"sample_id": suspect["id"], "split": queue["split"] or ""}
    data |= {name: value for name, value in suspect.items() if name in IDENTITY_COLUMNS}
    for role, label in (("given", suspect["given_label"]), ("suggested", suspect["suggested_label"])):
        data |= {f"{role}_label": label, f"{role}_name": value_names[label]}
    data["error_probability"] = round(suspect["error_probability"], 4)
    title = f"Sample {suspect['id']}"
    if "position" in suspect:
        data["position"] = suspect["position"]
        code = adapter.encode_labels(suspect["given_label"], suspect["position"])
        if (attribute := adapter.get_attribute_name(code, queue["class_names"])) is not None:
            data["attribute"], title = attribute, f"{title}, {attribute}"
    data["question"] = f"{title}: given {data['given_name']}, suggested {data['suggested_name']}"
    if image_url is not None:
        data["image"] = image_url.replace("{id}", quote(suspect["id"]))
    elif "image" in suspect:
        data["image"] = suspect["image"]
    if "text" in suspect:
        prefix, token, suffix = suspect["text"]
        data["text"] = f"{prefix}⟦{token}⟧{suffix}" if token else prefix
    return data


def _get_choice_value(name: str, index: int) -> str:
    """Return a class's value in exports: `name`, or "#index" if Label Studio or the import would misparse it."""
    is_literal = name.isprintable() and name == name.strip() and "$" not in name and not name.startswith(("{", "#"))
    return name if name and is_literal and parse_integer(name) in (None, index) else f"#{index}"


def _build_prediction(adapter: TaskAdapter, data: dict[str, Any], media_type: str) -> dict[str, object]:
    control, choice = "label", _get_choice_value(data["suggested_name"], data["suggested_label"])
    if adapter.aggregates_rows:
        control, choice = "action", "relabel"
    result = {"from_name": control, "to_name": media_type, "type": "choices", "value": {"choices": [choice]}}
    return {"model_version": "cj-lightning", "score": data["error_probability"], "result": [result]}


def _build_config(adapter: TaskAdapter, class_names: list[str], media_types: list[str]) -> bytes:
    view, to_name = Element("View"), media_types[0]
    SubElement(view, "Header", value="$question")
    if "image" in media_types:
        SubElement(view, "Image", name="image", value="$image", width="100%", maxWidth="384px", smoothing="false")
    if "text" in media_types:
        SubElement(view, "Text", name="text", value="$text")
    if not adapter.aggregates_rows:
        value_names = adapter.get_value_names(class_names)
        if len(value_names) >= _MIN_CLASSES_FOR_SEARCH:
            SubElement(view, "Filter", name="search", toName="label", minlength="1", placeholder="Find a class")
        choices = SubElement(view, "Choices", name="label", toName=to_name, choice="single-radio", showInline="true")
        for index, name in enumerate(value_names):
            value = _get_choice_value(name, index)
            caption = "".join(filter(str.isprintable, name)).replace("$", "＄")  # "$" starts a template variable
            SubElement(choices, "Choice", {"value": name} if value == name else {"value": caption, "alias": value})
    actions = SubElement(view, "Choices", name="action", toName=to_name, choice="single")
    for action, caption in (_MASK_ACTION_CAPTIONS if adapter.aggregates_rows else _ACTION_CAPTIONS).items():
        SubElement(actions, "Choice", value=caption, alias=action)
    indent(view)
    return tostring(view, encoding="unicode").encode() + b"\n"
