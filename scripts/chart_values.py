"""The chart's values. values.yaml, its schema and the reference are made from these."""

from typing import Annotated, Any, Literal

from pydantic import Field

from stoker_operator.resource import Content, Model

Count = Annotated[int, Field(ge=0)]
Positive = Annotated[int, Field(ge=1)]
Port = Annotated[int, Field(ge=1, le=65535)]
Labels = dict[str, str]
Fragment = dict[str, Any]
LogLevel = Literal["debug", "info", "warning", "error"]


class Image(Model):
    repository: str
    """With its registry."""
    tag: str = ""
    """For Stoker's own image, by default the chart's appVersion."""
    pull_policy: Literal["IfNotPresent", "Always", "Never"] = "IfNotPresent"
    """As in a container."""


class SecretKey(Model):
    name: str = ""
    """A Secret in this namespace."""
    key: str
    """The key in it."""


class Scheduled(Model):
    resources: Fragment = {}
    """Requests and limits."""
    node_selector: Labels = {}
    """As in a pod."""
    tolerations: list[Fragment] = []
    """As in a pod."""
    affinity: Fragment = {}
    """As in a pod."""
    topology_spread_constraints: list[Fragment] = []
    """By default, pods prefer different nodes."""
    priority_class_name: str = ""
    """As in a pod."""
    pod_annotations: Labels = {}
    """Added to each pod."""
    pod_security_context: Fragment = {
        "runAsNonRoot": True,
        "runAsUser": 65534,
        "runAsGroup": 65534,
        "fsGroup": 65534,
        "fsGroupChangePolicy": "OnRootMismatch",
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    """As in a pod."""


class Extensible(Scheduled):
    extra_args: list[str] = []
    """More flags. They come last, so they win."""
    env: list[Fragment] = []
    """More variables."""
    volumes: list[Fragment] = []
    """More volumes."""
    volume_mounts: list[Fragment] = []
    """Where they go."""


def _requests(cpu: str, memory: str) -> Fragment:
    return {"requests": {"cpu": cpu, "memory": memory}}


class Claim(Model):
    name: str = ""
    """A PersistentVolumeClaim that holds the model. Routers mount it too, for the tokenizer."""
    sub_path: str = ""
    """The model's folder in it."""


class S3(Model):
    uri: Annotated[str, Field(pattern="^(s3://.+)?$")] = ""
    """s3://BUCKET/FOLDER. Each pod copies it as it starts; routers copy only the tokenizer."""
    secret: str = ""
    """A Secret of AWS_* variables, such as AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL."""
    image: Image = Image(repository="amazon/aws-cli", tag="2.31.0")
    """An image that has the `aws` command."""


class Weights(Model):
    claim: Claim = Claim()
    """From a volume."""
    s3: S3 = S3()
    """From a bucket."""


class Autoscaling(Model):
    kind: Literal["none", "keda", "hpa", "external"] = "none"
    """With any but none, the chart leaves the replica count alone. external adds no scaler."""
    min_replicas: Positive = 1
    """The fewest."""
    max_replicas: Positive = 8
    """The most."""
    target_requests: Positive = 32
    """Open requests for each pod, by stoker_demand_requests."""
    scale_down_seconds: Annotated[int, Field(ge=0, le=3600)] = 600
    """How long demand must stay low. A pod that goes takes its cache with it."""
    prometheus_url: str = ""
    """For keda: a Prometheus that scrapes the routers."""


class Pool(Extensible):
    model: str = ""
    """The model's Hub id. With weights from elsewhere, only its name."""
    served_model_name: str = ""
    """What clients call it; by default `model`."""
    revision: str = ""
    """A branch, tag or commit on the Hub."""
    weights: Weights = Weights()
    """Where the weights come from, if not from the Hub."""
    replicas: Count = 1
    """How many engines."""
    autoscaling: Autoscaling = Autoscaling()
    """Scaling on demand."""
    tensor_parallel: Positive = 1
    """--tp-size"""
    pipeline_parallel: Positive = 1
    """--pp-size"""
    data_parallel: Annotated[int, Field(ge=1, le=100)] = 1
    """--dp-size. Each rank is routed to, and warmed, as a replica of its own."""
    nodes: Positive = 1
    """Pods in each engine. More than one needs the LeaderWorkerSet controller."""
    gpus: Count | Literal["auto"] = "auto"
    """For each pod; auto is the three sizes multiplied, over the nodes."""
    gpu_resource: str = "nvidia.com/gpu"
    """The device plugin's name for them."""
    runtime_class_name: str = ""
    """Such as nvidia, where that is not the default runtime."""
    shared_memory: str = "16Gi"
    """The limit on /dev/shm."""
    grammar_backend: Literal["xgrammar", "outlines", "llguidance"] = "xgrammar"
    """--grammar-backend. Schemas are linted for xgrammar."""
    schedule_policy: str = ""
    """--schedule-policy"""
    tool_call_parser: str = ""
    """--tool-call-parser"""
    reasoning_parser: str = ""
    """--reasoning-parser"""
    chat_template: str = ""
    """Jinja text in place of the model's own, for engines and routers alike."""
    kv_events: bool = True
    """Whether engines tell routers what they cache and evict."""
    log_level: LogLevel = "warning"
    """At info, the engine logs its key as it starts."""
    startup_seconds: Positive = 1800
    """How long downloading and loading may take."""
    grace_seconds: Annotated[int, Field(ge=10)] = 240
    """How long streams may run on in a pod that is being replaced."""
    image: Image = Image(repository="lmsysorg/sglang", tag="v0.5.23")
    """SGLang."""
    command: list[str] = ["python3", "-m", "sglang.launch_server"]
    """What gets the flags."""
    tolerations: list[Fragment] = [
        {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
    ]
    """As in a pod."""


class Engines(Model):
    labels: Labels = {}
    """What marks an engine's pod, your own too; by default stoker.dev/engine-of: RELEASE."""
    port: Port = 30000
    """Where they all listen."""


class Hub(Model):
    token_secret: SecretKey = SecretKey(key="token")
    """A Hugging Face token, for gated models."""
    endpoint: str = ""
    """A mirror's URL."""


class Service(Model):
    type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    """As in a Service."""
    port: Port = 80
    """For clients."""
    annotations: Labels = {}
    """As in a Service."""


class Router(Extensible):
    replicas: Positive = 2
    """All of them are active."""
    learn: bool = False
    """Also warm what traffic shows to be hot. It stores users' text in Redis."""
    keys_secret: SecretKey = SecretKey(key="keys.yaml")
    """A keys file, with tenants and their limits. A change is taken up without a restart."""
    isolate_tenants: bool = False
    """Give each tenant a cache of its own."""
    registered_schemas_only: bool = False
    """Refuse inline schemas."""
    grace_seconds: Positive = 180
    """How long streams may run on in a router that is being replaced."""
    log_level: LogLevel = "info"
    """No level logs a prompt or a key."""
    service: Service = Service()
    """The clients' Service."""
    resources: Fragment = _requests("500m", "768Mi")
    """Requests and limits."""


class Operator(Scheduled):
    replicas: Count = 2
    """One leads, and the others stand by."""
    log_level: LogLevel = "info"
    """No level logs a prompt or a key."""
    resources: Fragment = _requests("50m", "200Mi")
    """Requests and limits."""


class Persistence(Model):
    enabled: bool = True
    """Without it, a registry outlives Redis only in the routers and in the resources."""
    size: str = "2Gi"
    """Of the claim."""
    storage_class: str = ""
    """By default the cluster's."""


class Redis(Scheduled):
    url: str = ""
    """Your own Redis, in place of the chart's. It needs appendonly and noeviction."""
    url_secret: SecretKey = SecretKey(key="url")
    """The same, for a URL with a password."""
    image: Image = Image(repository="redis", tag="8.2")
    """Redis."""
    persistence: Persistence = Persistence()
    """Its volume."""
    resources: Fragment = _requests("50m", "128Mi")
    """Requests and limits."""


class Registry(Content):
    enabled: bool = True
    """Whether to make it."""


class Ingress(Model):
    enabled: bool = False
    """Whether to make one."""
    class_name: str = ""
    """By default the cluster's."""
    host: str = ""
    """By default any."""
    tls_secret: str = ""
    """A Secret with the host's certificate."""
    annotations: Labels = {
        "nginx.ingress.kubernetes.io/proxy-buffering": "off",
        "nginx.ingress.kubernetes.io/proxy-body-size": "0",
        "nginx.ingress.kubernetes.io/proxy-read-timeout": "1800",
        "nginx.ingress.kubernetes.io/proxy-send-timeout": "1800",
    }
    """The defaults stop ingress-nginx from buffering, cutting or refusing. Traefik needs none."""


class HttpRoute(Model):
    enabled: bool = False
    """Whether to make one."""
    parent_refs: list[Fragment] = []
    """The Gateways. For TLS, name an HTTPS listener in sectionName."""
    hostnames: list[str] = []
    """By default the listener's."""


class NetworkPolicy(Model):
    enabled: bool = True
    """Admit only routers and the operator to the chart's engines and Redis."""
    engine_scrapers: list[Fragment] = []
    """Peers that may also reach the engines' HTTP port, such as Prometheus."""


class Dashboards(Model):
    enabled: bool = False
    """Whether to make ConfigMaps for Grafana's sidecar."""
    labels: Labels = {"grafana_dashboard": "1"}
    """What the sidecar looks for."""
    namespace: str = ""
    """Where it looks, if not here."""


class Monitoring(Model):
    enabled: bool = False
    """PodMonitors and alert rules. They need the Prometheus operator."""
    labels: Labels = {}
    """What your Prometheus selects them by, such as release: kube-prometheus-stack."""
    interval: Annotated[str, Field(pattern="^[0-9]+[sm]$")] = "15s"
    """Between scrapes."""
    dashboards: Dashboards = Dashboards()
    """The three Grafana dashboards."""
    sentry_dsn_secret: SecretKey = SecretKey(key="dsn")
    """Report faults of routers and the operator to Sentry."""
    otlp_traces_endpoint: str = ""
    """Send the routers' traces there, by OTLP over HTTP."""


class Values(Model):
    pools: Annotated[
        dict[str, Pool],
        Field(
            json_schema_extra={"propertyNames": {"pattern": "^[a-z]([a-z0-9-]{0,18}[a-z0-9])?$"}}
        ),
    ] = {}
    """The SGLang pools, by name. Each takes any key of poolDefaults, and needs `model`."""
    pool_defaults: Pool = Pool()
    """What a pool has unless it says otherwise."""
    engines: Engines = Engines()
    """How routers and the default SchemaRegistry find pods."""
    hub: Hub = Hub()
    """The Hugging Face Hub, for engines and routers."""
    image: Image = Image(repository="stoker")
    """Stoker."""
    image_pull_secrets: list[Fragment] = []
    """For every pod."""
    existing_secret: str = ""
    """Holds client-key, admin-token, engine-key and redis-password. By default they are made."""
    ipv6: bool = False
    """Listen on IPv6, where that is the family of the pods' first address."""
    router: Router = Router()
    """The routers."""
    operator: Operator = Operator()
    """The operator."""
    redis: Redis = Redis()
    """Holds the registry."""
    registry: Registry = Registry()
    """The default SchemaRegistry, which selects every engine."""
    ingress: Ingress = Ingress()
    """An Ingress to the routers' client port."""
    http_route: HttpRoute = HttpRoute()
    """A Gateway API route to it."""
    monitoring: Monitoring = Monitoring()
    """For the engines' own metrics, also set networkPolicy.engineScrapers."""
    network_policy: NetworkPolicy = NetworkPolicy()
    """KV events hold prompts and take no key, so keep this on."""
    global_: Annotated[Fragment, Field(alias="global")] = {}
    """Not used. Helm passes it to every subchart."""
