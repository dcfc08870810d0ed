"""Learn which ISP filters bring dark RAW photos back, a step at a time, through a replay pool.

python examples/learn_filters.py DATA [STEPS]
"""

import sys

import torch

import visionmill as vm

SIZE, EPISODE, BATCH = 32, 3, 32
STOPPED, STEPS, USED = 1, 2, 3
# All but `denoise`, which costs far more than the other nine together.
FILTERS = [each for each in vm.isp.FILTERS if each is not vm.isp.denoise]
COUNTS = [each.count for each in FILTERS]


def scores(images, photos):
    """Decibels against the photos as they were before they were darkened."""
    return -10 * (images - photos).square().mean((1, 2, 3)).add(1e-6).log10()


def act(policy, images, states):
    """Every filter's result, and the odds of choosing each."""
    light = images.mean((2, 3)).add(1e-3).log() / 2 + 1
    choice, *outputs = policy(torch.cat([light, states[:, STEPS:]], 1)).split(
        [len(FILTERS), *COUNTS], 1
    )
    results = [f(images, f.parameters(u)) for f, u in zip(FILTERS, outputs, strict=True)]
    return torch.stack(results, 1), choice.softmax(1)


def advanced(states, chosen):
    states = states.clone()
    states[:, STEPS] += 1
    states[range(len(states)), USED + chosen] = 1
    states[:, : STOPPED + 1] = states[:, STEPS, None] >= EPISODE
    return states


@torch.no_grad()
def judge(policy, records, photos):
    images, states = (records.torch()[name] for name in ("images", "states"))
    choices = []
    for _ in range(EPISODE):
        results, odds = act(policy, images, states)
        chosen = odds.argmax(1)
        images, states = results[range(len(images)), chosen], advanced(states, chosen)
        choices.append(FILTERS[chosen.mode().values].name)
    return f"score {scores(images, photos).mean():.2f} dB by {', '.join(choices)}"


def main(source, steps=200):
    torch.manual_seed(0)
    data = vm.open(source)
    frame = vm.Recipe([vm.ops.Letterbox(size=SIZE, fill=0)])
    photos = {s.key: torch.tensor(frame(s).image).permute(2, 0, 1) / 255 for s in data}

    def photos_of(records):
        return torch.stack([photos[key] for key in records.keys])

    pool = vm.ReplayPool(data, vm.Recipe.named("night", size=SIZE), filters=len(FILTERS))
    policy = torch.nn.Sequential(
        torch.nn.Linear(4 + len(FILTERS), 64),
        torch.nn.Tanh(),
        torch.nn.Linear(64, len(FILTERS) + sum(COUNTS)),
    )
    optimiser = torch.optim.Adam(policy.parameters(), 0.01)
    trial = pool.fresh(64)
    print(f"dark: {scores(trial.torch()['images'], photos_of(trial)).mean():.2f} dB")
    for step in range(int(steps)):
        if step % 50 == 0:
            print(f"step {step}: {judge(policy, trial, photos_of(trial))}")
        drawn = pool.draw(BATCH)
        batch = drawn.torch()
        results, odds = act(policy, batch["images"], batch["states"])
        earned = torch.stack([scores(each, photos_of(drawn)) for each in results.unbind(1)], 1)
        # The entropy term keeps it trying every filter until their parameters are learnt.
        loss = -(odds * (earned - 0.2 * odds.add(1e-9).log())).sum(1).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        chosen = (odds.cumsum(1)[:, :-1] < batch["noise"][:, :1]).sum(1)
        pool.put(drawn, results[range(BATCH), chosen], advanced(batch["states"], chosen))
    print(f"step {steps}: {judge(policy, trial, photos_of(trial))}")
    print(pool.stats())


if __name__ == "__main__":
    main(*sys.argv[1:])
