from .factory import create_classifier as create_classifier
from .factory import init_variables as init_variables
