from .deeplift import compute_deeplift as compute_deeplift
from .gradients import compute_grad_cam as compute_grad_cam
from .gradients import compute_integrated_gradients as compute_integrated_gradients
from .lime import compute_lime as compute_lime
