"""slime's log hooks, called as its rollout manager calls them."""

from argparse import Namespace

from rlvitals.integrations.slime import log_evaluation, log_rewards


def arguments(sidecar, run):
    variables = {"RLVITALS_RUN": run, "RLVITALS_URL": sidecar.url}
    return Namespace(train_env_vars=variables, reward_key="score", num_rollout=2)


def test_each_data_sets_mean_is_an_evaluation(sidecar, run):
    for step, rewards in (0, [1, 0, 0, 0]), (5, [1, 1]):
        assert not log_evaluation(step, arguments(sidecar, run), {"aime": {"rewards": rewards}}, {})
    points = sidecar.points(run, "reward/aime", role="eval")
    assert [(each["step"], each["mean"]) for each in points] == [(0, 0.25), (5, 1)]


def test_the_numbers_in_a_reward_are_its_components(sidecar, run):
    rewards = [{"score": 1, "acc": True, "pred": "7"}, {"score": 0, "acc": False}, None]
    samples = [Namespace(reward=each) for each in rewards]
    for step in (0, 1):
        assert not log_rewards(step, arguments(sidecar, run), samples, {}, 1.0)
    points = sidecar.points(run, "reward/acc", role="driver")
    assert [(each["count"], each["mean"]) for each in points] == [(2, 0.5), (2, 0.5)]
    assert sidecar.points(run, "reward/score", role="driver") == []
