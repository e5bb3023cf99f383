"""All text methods. A model's default is the first that supports it and sets `is_preferred`."""

from whyserve_server.text.methods.base import TextMethod
from whyserve_server.text.methods.deletion import Deletion
from whyserve_server.text.methods.guided import Guided
from whyserve_server.text.methods.lrp import Lrp

METHODS: tuple[type[TextMethod], ...] = (Lrp, Guided, Deletion)
