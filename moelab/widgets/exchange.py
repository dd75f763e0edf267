"""A stepper through the phases of one all-to-all."""

import ipywidgets
from matplotlib.figure import Figure

from moelab.parallel.recording import PHASES, ExchangeRecording, check_recording
from moelab.plots.exchange import TITLES, Sheet, number_text, plot_exchange
from moelab.widgets.controls import Panel

EXPLANATIONS = {
    "before": "The workspace is zeroed only once, so whatever an earlier step wrote is still there.",
    "take_slots": "Each token takes the next free slot on every rank that holds one of its experts. "
    "Its own rank notes where, and tells each target how many tokens to expect.",
    "send": "Each rank writes its tokens, with all their ids and weights, straight into the targets' memory. "
    "Every source has its own rows there, so no two writers collide.",
    "meet": "Each rank counts its epoch up, stores it in every rank's dispatch flags, "
    "and waits until all its own flags have reached it. Then every token has arrived.",
    "clear_unused": "Slots beyond a source's counter get the id -1, or the experts would take stale rows "
    "for tokens. Their activations and weights stay stale.",
    "compute": "Each rank runs its own experts on its rows, and leaves their weighted sum in its combine "
    "region. Rows with no expert give zero.",
    "meet_again": "The epoch goes up again, and into the combine flags: this rank's results may be read.",
    "pull": "Each token reads its results from the slots that it noted, and adds them. "
    "The routing weights are in them already.",
}


def explore_exchange(recording: ExchangeRecording) -> ipywidgets.Widget:
    """Step through what `record_exchange` kept, following one token.

    The controls are its `phase`, `token`, `back` and `next` attributes.
    """
    check_recording(recording)
    return ExchangeStepper(recording)


class ExchangeStepper(Panel):
    def __init__(self, recording: ExchangeRecording) -> None:
        self._recording = recording
        phases = [(TITLES[phase], phase) for phase in PHASES]
        self.phase = ipywidgets.Dropdown(options=phases, description="phase")
        tokens = [(f"token {t}, on rank {recording.path(t)[0]}", t) for t in range(len(recording.x))]
        self.token = ipywidgets.Dropdown(options=tokens, description="follow")
        self.back = ipywidgets.Button(description="Back", icon="arrow-left")
        self.next = ipywidgets.Button(description="Next", icon="arrow-right", button_style="primary")
        self.back.on_click(lambda _: self._move(-1))
        self.next.on_click(lambda _: self._move(1))
        self.caption = ipywidgets.HTML()
        controls = [self.back, self.next, self.phase, self.token]
        super().__init__([controls], Sheet(recording).inches, above=[self.caption])

    def _move(self, by: int) -> None:
        self.phase.index = min(max(self.phase.index + by, 0), len(PHASES) - 1)

    def _update(self) -> None:
        phase, token = self.phase.value, self.token.value
        self.back.disabled, self.next.disabled = phase == PHASES[0], phase == PHASES[-1]
        self.caption.value = (  # of fixed height, so that the picture stays still
            f'<div style="line-height:1.5;min-height:6em;max-width:960px">{EXPLANATIONS[phase]}<br>'
            f"<b>Token {token}</b> {tell(self._recording, phase, token)}</div>"
        )

    def _draw(self, figure: Figure) -> None:
        ax = figure.add_axes((0, 0, 1, 1))
        plot_exchange(self._recording, self.phase.value, token=self.token.value, ax=ax)


def tell(recording: ExchangeRecording, phase: str, token: int) -> str:
    """What a phase means for one token, with the numbers in the workspace."""
    home, copies = recording.path(token)
    if not copies:
        return "chose no expert, so it goes nowhere and its output is zero."
    ids = recording.routing.ids[token].tolist()
    epoch = int(recording.view(phase, home, "epoch"))
    clauses = []
    for target, slot in copies:
        own = [str(expert) for expert in ids if expert in recording.experts[target]]
        experts = f"expert{'s' * (len(own) > 1)} {_listed(own)}"
        result = number_text(recording.view(phase, target, "combine")[home, slot, 0].item())
        count = int(recording.view(phase, target, "recv_counters")[home])
        said = {
            "before": f"{experts} on rank {target}",
            "take_slots": f"slot {slot} on rank {target}",
            "send": f"row ({home}, {slot}) of rank {target}",
            "clear_unused": f"on rank {target} (slot {slot} is below the counter, {count})",
            "compute": f"{result} from {experts} on rank {target}",
            "pull": f"{result} from rank {target}",
        }
        clauses.append(said.get(phase, f"rank {target}"))
    where = _listed(clauses)
    spare = " A choice that needs no copy of its own notes -1." if len(copies) < len(ids) else ""
    return {
        "before": f"is on rank {home}, and chose {where}.",
        "take_slots": f"takes {where}.{spare}",
        "send": f"is copied to {where}.",
        "meet": f"is known to be on {where}, now that dispatch_flags[{home}] there reads {epoch}.",
        "clear_unused": f"keeps its ids {where}.",
        "compute": f"gets {where}.",
        "meet_again": f"may be fetched, now that rank {home} has the flag {epoch} from {where}.",
        "pull": f"reads {where}, so y[0] is {number_text(recording.y[token, 0].item())}.",
    }[phase]


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
