"""The routes, through the SDK. No job is trained here."""

import openai
import pytest

from tests.apps.finetuning.conftest import create, upload
from tokenloft_apps.registry.models import ServedModel
from tokenloft_apps.tenants import services
from tokenloft_apps.tenants.models import AuditEvent

pytestmark = pytest.mark.usefixtures("model")


def test_a_new_job_has_its_defaults_and_is_audited(sdk):
    job = sdk.fine_tuning.jobs.create(model="m", training_file=(file_id := upload(sdk)))
    assert (job.status, job.fine_tuned_model, job.trained_tokens, job.error) == ("validating_files", None, None, None)
    assert (job.rank, job.hyperparameters.n_epochs, job.method.supervised.hyperparameters.batch_size) == (
        16,
        "auto",
        "auto",
    )
    assert sdk.fine_tuning.jobs.retrieve(job.id) == job
    assert sdk.files.retrieve(file_id).expires_at is None
    assert sdk.fine_tuning.jobs.cancel(job.id).status == sdk.fine_tuning.jobs.cancel(job.id).status == "cancelled"
    audited = AuditEvent.objects.filter(resource_id=job.id).order_by("id")
    assert [event.type for event in audited] == ["fine_tuning_job.created", "fine_tuning_job.cancelled"]


def test_hyperparameters_in_their_older_place(sdk):
    chosen = {"n_epochs": 2.0, "batch_size": "auto", "learning_rate_multiplier": 0.5, "rank": 8}
    job = create(sdk, method=None, hyperparameters=chosen, seed=0)
    assert job.hyperparameters.to_dict() == {"n_epochs": 2, "batch_size": "auto", "learning_rate_multiplier": 0.5}
    assert (job.rank, job.seed) == (8, 0)


def test_jobs_are_listed_newest_first_and_found_by_metadata(sdk):
    ids = [create(sdk, metadata=metadata).id for metadata in ({"0": "true", "b": ""}, {"0": "x"}, None)]

    def listed(**query):
        return [job.id for job in sdk.fine_tuning.jobs.list(limit=1, **query)]

    assert listed() == ids[::-1]
    assert listed(metadata={"0": "true"}) == listed(extra_query={"metadata[b]": ""}) == ids[:1]
    assert listed(extra_query={"metadata": "null"}) == ids[2:]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": {"type": "dpo"}}, "'dpo' is not supported"),
        ({"method": {"type": "supervised", "reinforcement": {}}}, "'reinforcement' is not supported"),
        ({"n_epochs": 0}, "whole number from 1 to 100"),
        ({"batch_size": 1.5}, "whole number from 1 to 256"),
        ({"batch_size": True}, "whole number"),
        ({"multiplier": -1}, "above 0"),
        ({"hyperparameters": {"n_epochs": 4}}, "n_epochs is given twice"),
        ({"hyperparameters": {"learning_rate": 1}}, "Unknown field"),
        ({"extra_body": {"rank": 65}}, "up to the rank 64"),
        ({"suffix": "x" * 65}, "suffix"),
        ({"metadata": {str(key): "" for key in range(17)}}, "16 keys"),
        ({"integrations": [{"type": "wandb", "wandb": {"project": "p"}}]}, "none are supported"),
    ],
)
def test_refused_options(sdk, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        create(sdk, **options)
    assert not sdk.fine_tuning.jobs.list().data


def test_files_keep_to_their_purpose(sdk):
    with pytest.raises(openai.BadRequestError, match="Upload it with 'fine-tune'"):
        create(sdk, validation_file=sdk.files.create(file=b"{}", purpose="batch").id)
    with pytest.raises(openai.BadRequestError, match="is for fine-tuning"):
        sdk.batches.create(input_file_id=upload(sdk), endpoint="/v1/completions", completion_window="24h")


def test_which_models_may_be_trained(sdk, offer, connect, issue, settings):
    offer(name="embedder", generates=False)
    with pytest.raises(openai.BadRequestError, match="does not generate text"):
        create(sdk, model="embedder")
    for source in "/models/owl.GGUF", "owner/owl:Q4_K_M":
        offer(name=source, source=source)
        with pytest.raises(openai.BadRequestError, match="from a GGUF file"):
            create(sdk, model=source)
    for client, name in (sdk, "unknown"), (connect(issue(allowed_models=["embedder"]).value), "m"):
        with pytest.raises(openai.NotFoundError):
            create(client, model=name)
    ServedModel.objects.update(trainable=False)
    with pytest.raises(openai.BadRequestError, match="the operator has not allowed it"):
        create(sdk)


def test_a_project_has_a_bounded_number_of_open_jobs(sdk, settings):
    settings.MAX_OPEN_TRAINING_JOBS = 1
    first = create(sdk)
    with pytest.raises(openai.RateLimitError, match="1 unfinished jobs"):
        create(sdk)
    sdk.fine_tuning.jobs.cancel(first.id)
    assert create(sdk).status == "validating_files"


def test_an_outsider_finds_nothing(sdk, connect, issue, actor):
    job, outsider = create(sdk), connect(issue(services.create_project(actor, name="other")).value)
    jobs = outsider.fine_tuning.jobs
    for call in jobs.retrieve, jobs.cancel, jobs.list_events, jobs.checkpoints.list:
        with pytest.raises(openai.NotFoundError):
            call(job.id)
    with pytest.raises(openai.NotFoundError):
        jobs.create(model="m", training_file=job.training_file)
    with pytest.raises(openai.NotFoundError):
        create(outsider, validation_file=job.training_file)
    assert not jobs.list().data


def test_the_scope_adapters_opens_jobs_and_only_their_files(sdk, connect, issue, admin_key):
    for key in issue(scopes=["inference", "usage"]), admin_key:
        with pytest.raises(openai.PermissionDeniedError):
            connect(key.value).fine_tuning.jobs.list()
    batch_file, training = sdk.files.create(file=b"{}", purpose="batch"), connect(issue(scopes=["adapters"]).value)
    job = create(training)
    assert [file.id for file in training.files.list()] == [job.training_file]
    with pytest.raises(openai.NotFoundError):
        training.files.content(batch_file.id)
    with pytest.raises(openai.PermissionDeniedError):
        training.files.create(file=b"{}", purpose="batch")
