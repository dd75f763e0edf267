"""Files of saved responses, from vLLM or SGLang."""

from pathlib import Path

from moelab.traces.readers import sglang, vllm
from moelab.traces.readers.ids import Ids
from moelab.traces.readers.job import NOT_CAPTURED, Job, plain_name
from moelab.traces.readers.text import records
from moelab.traces.trace import RoutingTrace

KEYS = {"choices", "meta_info", "routed_experts", "prompt_routed_experts", "response", "error", "object"}


def read(job: Job, paths: list[Path]) -> RoutingTrace:
    ids, found, refusal = Ids(job), list[bool](), ""
    for path, file in job.each(paths):
        for number, response in enumerate(records(file), 1):
            job.where = f"{path}, record {number}"
            if isinstance(response.get("response"), dict):  # a line of a batch job's output
                response = response["response"].get("body") or response["response"]
            if not refusal and (error := response.get("error") or response.get("message")):
                refusal = f". The server answered with an error: {error!r:.200}"
            parts = (response, *(response.get("choices") or ()))
            engine = sglang if any(part.get("meta_info") or part.get("sglext") for part in parts) else vllm
            found += engine.add(ids, response, str(response.get("id") or f"{plain_name(path).stem} {number}"))
            job.where = str(path)
    if not any(found):
        advice = refusal or (
            ". Start the server with --enable-return-routed-experts; SGLang also needs "
            "return_routed_experts in the request"
        )
        raise ValueError(f"{NOT_CAPTURED}: no response has routed_experts{advice}")
    if not all(found):
        job.notes.append(
            f"{found.count(False):,} of {len(found):,} responses have no routing: left out{refusal}"
        )
    return ids.finish()
