"""Running the tasks of `train` in this process, which saves the seconds that importing Beam takes."""

from faceworth.schemas.job import ModelSpec
from faceworth.training.plan import TrainingPlan
from faceworth.training.prediction import create_progress_bar, load_crop_function
from faceworth.training.ridge import RidgeSums
from faceworth.training.tasks import HeldOutResult, TrainingJob, fit_model, score_test_rows, sum_training_rows


def run_job_locally(job: TrainingJob, plan: TrainingPlan) -> HeldOutResult:
    """Do what the graph TrainQualityModel does, one task after another. Each task uses every core."""
    model = _fit_model(job, plan.counts.training)
    result = HeldOutResult()
    if plan.counts.scored == 0:
        return result
    run_model = load_crop_function(model, job.device)
    with create_progress_bar("Testing", plan.counts.scored) as bar:
        for task in job.tasks:
            result += score_test_rows(task, run_model, job.mean_target, bar.update)
    return result


def _fit_model(job: TrainingJob, image_count: int) -> ModelSpec:
    compute_features = load_crop_function(job.feature_model, job.device)
    sums = RidgeSums()
    with create_progress_bar("Training", image_count) as bar:
        for task in job.tasks:
            sums += sum_training_rows(task, compute_features, bar.update)
    return fit_model(sums, job)
