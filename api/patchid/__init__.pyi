# The public API. Type checkers read this stub, and __init__.py parses it for its lazy imports.

from patchid_client.feature_store.reader import Arrays as Arrays
from patchid_client.feature_store.reader import Store as Store
from patchid_client.inference.detector import Detector as Detector
from patchid_client.library import load_store as load_store
from patchid_client.library import prepare as prepare
from patchid_client.library import score as score
from patchid_common.errors import PatchIDError as PatchIDError
from patchid_common.installation import Extra
from patchid_common.metrics.evaluator import Evaluation as Evaluation
from patchid_common.metrics.score_arrays import evaluate as evaluate
from patchid_common.model.model_file import Model as Model
from patchid_common.model.verdict import Result as Result
from patchid_simulations.experiments.api import compare as compare
from patchid_simulations.experiments.api import simulate as simulate
from patchid_simulations.experiments.comparison import Run as Run

__version__: str

def _get_required_extra(module_name: str) -> Extra | None: ...
