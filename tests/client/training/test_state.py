import numpy as np
import pytest
from flwr.app import Context, RecordDict
from pydantic import ValidationError

from patchid_client.node.ledger import create_ledger, open_ledger
from patchid_client.training.state import ClientState, restore_client_state
from patchid_common.config.splits import SplitRule
from patchid_common.protocol.config import LocalTrainingConfig, TrainingConfig
from patchid_common.protocol.messages import RequestHeader, SerializedRequest
from patchid_common.protocol.requests import RequestType
from patchid_common.protocol.schedule import Schedule
from stores import RECIPE

CONFIG = TrainingConfig(
    recipe=RECIPE, species=("print",), split=SplitRule(seed=3), photos=((2, 4),) * 3, copies=True
)


@pytest.fixture
def state():
    """A state in which no field has its default."""
    generator = np.random.default_rng(0)
    return ClientState(
        transcript_digest="ab" * 32,
        config=CONFIG,
        local_config=LocalTrainingConfig(learning_rate=0.1 + 0.2, epochs=3, proximal_mu=30.0),
        basis=generator.normal(size=(3, 4)).T,
        variances=generator.random(4),
        whitening_axes=generator.normal(size=(4, 4)).astype(np.float32),
        class_sums=generator.normal(size=(2, 4)),
        ridge=generator.random(4),
        adam_step_count=17,
        adam_first_moment=generator.normal(size=(1, 4)),
        adam_second_moment=generator.random((1, 4)),
        baseline_error_counts=np.empty(0),
    )


@pytest.fixture
def context():
    return Context(0, 1, {}, RecordDict(), {})


@pytest.fixture
def ledger_path(tmp_path):
    create_ledger(tmp_path / "ledger.sqlite")
    return tmp_path / "ledger.sqlite"


def create_request(round_number):
    header = RequestHeader(
        request_type=RequestType.CENSUS,
        training_id="a" * 32,
        round=round_number,
        roster_fingerprint=None,
        schedule=Schedule(step=RequestType.ADAM_EPOCH, rounds=1),
        config=CONFIG,
    )
    return SerializedRequest.create(header, {})


def assert_states_equal(actual, expected):
    for name, expected_value in expected:
        value = getattr(actual, name)
        assert type(value) is type(expected_value), name
        if isinstance(expected_value, np.ndarray):
            np.testing.assert_array_equal(value, expected_value, strict=True)
        else:
            assert value == expected_value, name


def test_serialization_round_trips_every_field(state):
    assert state.model_fields_set == set(ClientState.model_fields)
    assert_states_equal(ClientState.deserialize(*state.serialize()), state)


def test_default_state_serializes_to_empty_object():
    assert ClientState().serialize() == ("{}", {})
    assert_states_equal(ClientState.deserialize("{}", {}), ClientState())


def test_deserialization_rejects_unknown_field():
    with pytest.raises(ValidationError):
        ClientState.deserialize('{"step_count": 1}', {})


def test_flower_context_round_trips_every_field(state, context):
    with restore_client_state(context) as restored:
        assert_states_equal(restored, ClientState())
        for name, value in state:
            setattr(restored, name, value)
    for _ in range(2):
        with restore_client_state(context) as restored:
            assert_states_equal(restored, state)


def test_flower_context_discards_changes_of_failed_request(context):
    with restore_client_state(context) as state:
        state.adam_step_count, state.ridge = 1, np.ones(2)
    with pytest.raises(RuntimeError), restore_client_state(context) as state:
        state.adam_step_count, state.ridge = 2, np.zeros(2)
        raise RuntimeError
    with restore_client_state(context) as state:
        assert_states_equal(state, ClientState(adam_step_count=1, ridge=np.ones(2)))


def test_ledger_round_trips_every_field(state, ledger_path):
    with open_ledger(ledger_path) as ledger:
        assert_states_equal(ledger.load_client_state(), ClientState())
        ledger.save_reply(create_request(1), b"", state)
    with open_ledger(ledger_path) as ledger:
        assert_states_equal(ledger.load_client_state(), state)


def test_ledger_writes_only_changed_arrays(ledger_path):
    for round_number in (1, 2, 3):
        with open_ledger(ledger_path) as ledger:
            state = ledger.load_client_state()
            if round_number == 1:
                state.basis, state.adam_first_moment = np.eye(3), np.zeros(1)
            state.adam_first_moment = state.adam_first_moment + 1
            ledger.save_reply(create_request(round_number), b"", state)
            (row_count,) = ledger._execute("SELECT total_changes()").fetchone()
        # The reply and the scalar fields take one row each.
        assert row_count - 2 == (2 if round_number == 1 else 1)
    with open_ledger(ledger_path) as ledger:
        expected = ClientState(basis=np.eye(3), adam_first_moment=np.array([3.0]))
        assert_states_equal(ledger.load_client_state(), expected)
