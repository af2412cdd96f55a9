"""Three sites fine-tune distilgpt2 with LoRA, and upload two bytes per trained value.

It needs transformers and peft. Without text files, each site has some of Python's own help texts.
"""

import argparse
import math
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from secagg import Aggregator, Identity, Node, Rules, Terms, drive
from secagg.training import (
    TrainingArgs,
    TrainingCollector,
    TrainingNode,
    TrainingPlan,
    TrainingRequest,
)

TOKENS_PER_ROW = 64
HELD_OUT = 0.1


def plan_for(base):
    """The base model is the site's own choice: from `model_args`, the server would pick it."""

    class Lora(TrainingPlan):
        def init_model(self):
            adapters = peft.LoraConfig(
                task_type="CAUSAL_LM",
                r=8,
                lora_alpha=32,
                target_modules=["c_attn"],
                fan_in_fan_out=True,
            )
            return peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), adapters)

        @property
        def local(self):  # Every site has the base model, so requests need not carry it.
            return [name for name in self.model.state_dict() if "lora_" not in name]

        def init_optimizer(self):
            return torch.optim.AdamW(self.model.parameters(), lr=2e-3)

        def training_data(self, text):
            tokens = AutoTokenizer.from_pretrained(base)(text, verbose=False)["input_ids"]
            rows = torch.tensor(tokens).unfold(0, TOKENS_PER_ROW, TOKENS_PER_ROW)
            return torch.utils.data.TensorDataset(rows)

        def training_step(self, batch):
            return self.model(input_ids=batch[0], labels=batch[0]).loss

        def testing_step(self, batch):
            return {"loss": self.training_step(batch)}

    return Lora


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="*", type=Path, help="one text file per site, 3 or more")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", default="lora-adapter", help="the folder for the result")
    options = parser.parse_args()
    texts = [path.read_text(encoding="utf-8") for path in options.texts]
    texts = texts or [topics[name][:12_000] for name in ("compound", "specialnames", "types")]
    data = {f"site{number}": text for number, text in enumerate(texts, 1)}
    plan = plan_for(options.model)

    # Once: the sites agree on the terms, and each pins them in its own rules.
    ids = {name: Identity.generate(name) for name in (*data, "hub")}
    roster = [ids[name].public for name in data]
    terms = Terms(roster, ids["hub"].public, min_nodes=len(data), handshake=True)
    rules = Rules(terms=terms.fingerprint, validation_ratio=HELD_OUT)
    session = terms.new_session()
    hub = Aggregator(session, ids["hub"])

    with tempfile.TemporaryDirectory() as folder:
        nodes = {
            name: TrainingNode(
                name,
                text,
                plans=[plan],
                state=Path(folder, name),
                secagg=Node.create(Path(folder, f"{name}.db"), session, ids[name], rules=rules),
            )
            for name, text in data.items()
        }
        uploaded = []

        def exchange(messages):  # A real transport would carry these bytes.
            for name, message in messages.items():
                reply = nodes[name].handle(message)
                uploaded.append(len(reply))
                yield name, reply

        drive(hub.handshake(), exchange)  # fresh keys for this run
        final = plan()
        parameters, state_ids, scales = final.shared_parameters(), None, None
        args = TrainingArgs(num_updates=4, batch_size=4, validation_ratio=HELD_OUT, metrics="loss")
        for round in range(1, options.rounds + 1):
            uploaded.clear()
            request = TrainingRequest(round=round, plan="Lora", parameters=parameters, args=args)
            collector = TrainingCollector(request, hub, state_ids=state_ids, bits=16, scales=scales)
            result = drive(collector, exchange)
            parameters, state_ids, scales = result.parameters, result.state_ids, result.scales
            before, after = (math.exp(result.metrics[f"{m}/loss"]) for m in ("global", "local"))
            values = sum(each.numel() for each in parameters.values())
            print(
                f"round {round}: held-out perplexity {before:.1f}, and {after:.1f} after local "
                f"training; {sum(uploaded) / len(nodes) / values:.2f} bytes a value"
            )
        for node in nodes.values():
            node.secagg.erase_keys()
            node.end_round()  # The last update is on its disk until then.

    final.load_shared_parameters(parameters)
    final.model.save_pretrained(options.out)
    print(f"the adapter is in {options.out}")


if __name__ == "__main__":
    main()
