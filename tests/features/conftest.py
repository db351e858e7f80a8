import pytest

from tests.features.helpers import FRONTEND_NAMES, build_frontend


@pytest.fixture(scope="session", params=FRONTEND_NAMES)
def frontend(request, tmp_path_factory):
    return build_frontend(request.param, tmp_path_factory.mktemp("encoder"))
