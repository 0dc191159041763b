import traceback

import pytest

from faceworth.runners.errors import unwrap_worker_errors
from faceworth.schemas import errors


@pytest.mark.parametrize("error_type", [errors.FaceworthError, *errors.FaceworthError.__subclasses__()])
def test_every_error_type_is_recovered_from_a_workers_traceback(error_type):
    text = "".join(traceback.format_exception(error_type("the cause [while running 'Step']")))
    with pytest.raises(errors.FaceworthError, match="^the cause$"), unwrap_worker_errors():
        raise RuntimeError(f"Pipeline failed: {text}")


def test_other_errors_keep_their_type():
    with pytest.raises(KeyError), unwrap_worker_errors():
        raise KeyError("a bug")
