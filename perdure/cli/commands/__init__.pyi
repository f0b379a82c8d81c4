from . import batch as batch
from . import batch_file as batch_file
from . import doctor as doctor
from . import jobs as jobs
from . import lists as lists
from . import run_and_chat as run_and_chat
from . import show as show
from . import worker as worker
