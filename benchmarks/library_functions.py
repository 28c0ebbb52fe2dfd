"""One hundred calls of functions from kornia and torchmetrics, on inputs of their usual kind."""

import kornia as K
import torch
from torchmetrics import functional as M


def calls():
    """Each is a function followed by its arguments."""
    torch.manual_seed(0)
    return [*kornia_calls(), *torchmetrics_calls()]


def each(module, names, *args):
    return [(getattr(module, name), *args) for name in names.split()]


def kornia_calls():
    image, other = torch.rand(2, 2, 3, 24, 24)
    gray, logits = image[:, :1].clone(), torch.randn(2, 3, 24, 24)
    labels, points = torch.randint(3, (2, 24, 24)), torch.randn(2, 16, 3)
    angles = torch.randn(16, 3) / 2
    rotations = K.geometry.axis_angle_to_rotation_matrix(angles)
    quaternions = K.geometry.axis_angle_to_quaternion(angles)
    homography = torch.eye(3) + torch.randn(2, 3, 3) / 100
    return [
        *each(K.color, "rgb_to_grayscale rgb_to_hsv rgb_to_hls rgb_to_lab rgb_to_luv", image),
        *each(K.color, "rgb_to_xyz rgb_to_ycbcr rgb_to_yuv rgb_to_linear_rgb sepia", image),
        *each(K.enhance, "adjust_gamma adjust_contrast adjust_saturation adjust_hue", image, 0.7),
        *each(K.enhance, "adjust_log adjust_sigmoid invert normalize_min_max", image),
        (K.enhance.sharpness, image, 0.5),
        (K.filters.gaussian_blur2d, image, 5, (1.5, 1.5)),
        (K.filters.unsharp_mask, image, 5, (1.5, 1.5)),
        (K.filters.bilateral_blur, image, 3, 0.1, (1.5, 1.5)),
        (K.filters.guided_blur, gray, image, 3, 0.01),
        *each(K.filters, "box_blur median_blur laplacian blur_pool2d", image, 3),
        *each(K.filters, "sobel spatial_gradient", image),
        *each(K.morphology, "dilation erosion", image, torch.ones(3, 3)),
        *each(K.feature, "harris_response gftt_response hessian_response", gray),
        *each(K.losses, "ssim_loss", image, other, 5),
        *each(K.losses, "charbonnier_loss cauchy_loss welsch_loss", image, other),
        (K.losses.psnr_loss, image, other, 1.0),
        (K.losses.total_variation, image),
        (K.losses.inverse_depth_smoothness_loss, gray, image),
        *each(K.losses, "dice_loss lovasz_softmax_loss", logits, labels),
        (K.losses.focal_loss, logits, labels, 0.5),
        (K.losses.tversky_loss, logits, labels, 0.5, 0.5),
        *each(K.geometry, "axis_angle_to_rotation_matrix axis_angle_to_quaternion", angles),
        *each(K.geometry, "rotation_matrix_to_quaternion rotation_matrix_to_axis_angle", rotations),
        *each(K.geometry, "quaternion_to_rotation_matrix normalize_quaternion", quaternions),
        (K.geometry.convert_points_from_homogeneous, points + 4),
        (K.geometry.transform_points, homography, points[..., :2]),
        (K.geometry.warp_perspective, image, homography, (24, 24)),
        (K.geometry.rotate, image, torch.tensor([10.0, 30.0])),
        (K.geometry.resize, image, (16, 16)),
        *each(K.geometry, "pyrdown pyrup", image),
        *each(K.geometry, "spatial_soft_argmax2d spatial_softmax2d", logits),
        (K.geometry.depth_to_3d_v2, gray[:, 0] + 1, torch.eye(3).repeat(2, 1, 1)),
    ]


def torchmetrics_calls():
    target = torch.rand(256) + 0.5
    predicted = (target + torch.randn(256) / 8).abs()
    rows, columns = torch.randn(2, 32, 16)
    logits, labels = torch.randn(256, 5), torch.randint(5, (256,))
    scores, truths = torch.rand(256), torch.randint(2, (256,))
    image = torch.rand(2, 3, 24, 24)
    noisy = (image + torch.randn_like(image) / 10).clamp(0.01, 1)
    sound = torch.randn(4, 2000)
    regression = """
        mean_squared_error mean_absolute_error mean_squared_log_error r2_score explained_variance
        mean_absolute_percentage_error symmetric_mean_absolute_percentage_error log_cosh_error
        pearson_corrcoef spearman_corrcoef concordance_corrcoef tweedie_deviance_score
        relative_squared_error
    """
    pairwise = """
        cosine_similarity pairwise_cosine_similarity pairwise_euclidean_distance
        pairwise_linear_similarity pairwise_manhattan_distance
    """
    binary = """
        binary_accuracy binary_f1_score binary_auroc binary_average_precision
        binary_calibration_error binary_hinge_loss
    """
    multiclass = "multiclass_accuracy multiclass_auroc multiclass_hinge_loss"
    images = """
        structural_similarity_index_measure universal_image_quality_index spectral_angle_mapper
        error_relative_global_dimensionless_synthesis root_mean_squared_error_using_sliding_window
    """
    audio = """
        signal_noise_ratio scale_invariant_signal_noise_ratio
        scale_invariant_signal_distortion_ratio
    """
    return [
        *each(M, regression, predicted, target),
        *each(M, pairwise, rows, columns),
        (M.kl_divergence, rows.softmax(1), columns.softmax(1)),
        *each(M.classification, binary, scores, truths),
        *each(M.classification, multiclass, logits, labels, 5),
        *each(M.image, images, noisy, image),
        (M.image.peak_signal_noise_ratio, noisy, image, 1.0),
        (M.image.total_variation, image),
        *each(M.audio, audio, sound + torch.randn_like(sound) / 10, sound),
        (M.text.perplexity, logits.view(8, 32, 5), labels.view(8, 32)),
    ]
