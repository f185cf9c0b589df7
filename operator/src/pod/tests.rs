use super::*;

fn job(spec: Value) -> NcclJob {
    object(json!({
        "apiVersion": "rankwarden.dev/v1alpha1", "kind": "NcclJob",
        "metadata": {"name": "big", "namespace": "team", "uid": "u1"},
        "spec": {"replicas": 2, "topologyKey": "rack", "watch": {"level": "light"}, "template": {
            "metadata": {"labels": {"team": "a"}, "annotations": {"sidecar.istio.io/inject": "true"}},
            "spec": spec,
        }},
    }))
}

fn config() -> crate::Config {
    let sidecars =
        json!({"imagePullSecrets": [{"name": "ours"}], "resources": {"limits": {"cpu": "1"}}});
    crate::Config {
        namespace: "system".into(),
        name: "operator".into(),
        pod: "operator-0".into(),
        service_address: Some([10, 96, 0, 9].into()),
        port: 8443,
        metrics_port: None,
        image: "rankwarden".into(),
        image_pull_policy: "Never".into(),
        volume: "/evidence".into(),
        is_volume_temporary: false,
        settings: json!({"sidecars": sidecars}).to_string().parse().unwrap(),
    }
}

fn build_pod(job: &NcclJob, role: PodRole, pod_options: &PodOptions) -> Value {
    json!(build(job, &Sidecars { config: &config(), authority: "PEM".into() }, role, pod_options))
}

fn built(spec: Value, pod_options: &PodOptions) -> Value {
    build_pod(&job(spec), PodRole::Slot(1, 2), pod_options)
}

fn each<'a>(list: &'a Value, field: &str) -> Vec<&'a str> {
    list.as_array().unwrap().iter().filter_map(|item| item[field].as_str()).collect()
}

#[test]
fn the_trainer_is_wrapped_and_the_rest_is_left_alone() {
    let other = json!({"name": "tensorboard", "command": ["tensorboard"]});
    let variables = json!([
        {"name": env::WATCH_LEVEL, "value": "off"},
        {"name": "DB", "valueFrom": {"secretKeyRef": {"name": "db", "key": "url"}}},
    ]);
    let template = json!({
        "securityContext": {"runAsUser": 1000},
        "imagePullSecrets": [{"name": "theirs"}],
        "initContainers": [{"name": "fetch"}],
        "containers": [other, {"name": "trainer", "command": ["python", "my train.py"], "env": variables}],
    });
    let mut pod = built(template, &PodOptions { attempt: 3, ..PodOptions::default() });
    let (spec, trainer) = (&pod["spec"], &pod["spec"]["containers"][1]);
    assert_eq!((&spec["containers"][0], &spec["affinity"]), (&other, &Value::Null));
    assert!(trainer["command"].to_string().ends_with(r#""30s","--","python","my train.py"]"#));
    assert_eq!(each(&trainer["env"], "value"), ["off", "DB", "u1"]);
    assert_eq!(
        each(&spec["initContainers"], "name"),
        ["rankwarden-install", "fetch", "rankwarden-agent"]
    );
    assert_eq!(spec["initContainers"][2]["securityContext"]["runAsUser"], 1000);
    assert_eq!(each(&spec["imagePullSecrets"], "name"), ["theirs", "ours"]);
    let (labels, annotations) = (&pod["metadata"]["labels"], &pod["metadata"]["annotations"]);
    assert_eq!((&labels["team"], &labels["sidecar.istio.io/inject"]), (&json!("a"), &Value::Null));
    assert_eq!(annotations["linkerd.io/inject"], "disabled");

    pod["metadata"]["uid"] = "p1".into();
    let view = PodView::of(&object(pod)).unwrap();
    assert_eq!(
        (&*view.name, &*view.owner, view.slot, view.generation, view.attempt),
        ("big-1-r2", "u1", Some(1), 2, 3)
    );
}

#[test]
fn standby_reaches_the_launcher_with_its_modules() {
    for (standby, want) in [
        (json!(null), vec!["u1"]),
        (json!({}), vec!["u1", "torch"]),
        (json!({"modules": ["timm", "megatron.core"]}), vec!["u1", "torch,timm,megatron.core"]),
    ] {
        let mut job = job(json!({"containers": [{"name": "trainer"}]}));
        (job.spec.standby, job.spec.watch.level) = (object(standby), None);
        let pod = build_pod(&job, PodRole::Slot(0, 0), &PodOptions::default());
        assert_eq!(each(&pod["spec"]["containers"][0]["env"], "value"), want);
    }
}

#[test]
fn shared_memory_dns_and_resources_follow_the_template() {
    let shm = json!([{"name": "theirs", "mountPath": "/dev/shm/"}]);
    let (gpu, cpu) =
        (json!({"limits": {"nvidia.com/gpu": "8"}}), json!({"requests": {"cpu": "8"}}));
    for (mut template, container, want) in [
        (json!({}), json!({"resources": gpu}), (1, false, None, false)),
        (json!({"hostIPC": true}), json!({"resources": cpu}), (0, true, None, false)),
        (
            json!({"resources": cpu}),
            json!({"resources": cpu, "volumeMounts": shm}),
            (0, false, None, false),
        ),
        (
            json!({"hostNetwork": true}),
            json!({}),
            (1, false, Some("ClusterFirstWithHostNet"), false),
        ),
        (
            json!({"hostNetwork": true, "dnsPolicy": "Default"}),
            json!({}),
            (1, false, Some("Default"), true),
        ),
    ] {
        template["containers"] = json!([container]);
        template["containers"][0]["name"] = "trainer".into();
        let spec = &built(template.clone(), &PodOptions::default())["spec"];
        let agent = &spec["initContainers"][1];
        let got = (
            each(&spec["volumes"], "name").iter().filter(|it| **it == "rankwarden-shm").count(),
            agent["resources"] != json!({}),
            spec["dnsPolicy"].as_str(),
            agent["args"].to_string().contains("--address=10.96.0.9"),
        );
        assert_eq!(got, want, "{template}");
    }
}

#[test]
fn every_alternative_of_the_templates_affinity_keeps_off_bad_nodes() {
    let zone =
        |name| json!({"matchExpressions": [{"key": "zone", "operator": "In", "values": [name]}]});
    let required = "requiredDuringSchedulingIgnoredDuringExecution";
    let template = json!({
        "containers": [{"name": "trainer"}],
        "tolerations": [{"operator": "Exists"}],
        "affinity": {"nodeAffinity": {required: {"nodeSelectorTerms": [zone("a"), zone("b")]}}},
    });
    let avoid = |node: &str, is_required| Avoided { node: node.into(), is_required, until: 99.0 };
    let avoided = vec![avoid("bad", true), avoid("odd", false)];
    let pod = built(
        template,
        &PodOptions { avoided, domain: Some("r1".into()), ..PodOptions::default() },
    );
    let affinity = &pod["spec"]["affinity"]["nodeAffinity"];
    for term in [0, 1].map(|at| &affinity[required]["nodeSelectorTerms"][at]) {
        assert_eq!(each(&term["matchExpressions"], "key"), ["zone", "rankwarden.dev/quarantined"]);
        assert_eq!(
            term["matchFields"],
            json!([{"key": "metadata.name", "operator": "NotIn", "values": ["bad"]}])
        );
    }
    let preferred = &affinity["preferredDuringSchedulingIgnoredDuringExecution"];
    assert_eq!(preferred[0]["preference"]["matchFields"][0]["values"], json!(["odd"]));
    assert_eq!(preferred[1]["preference"]["matchExpressions"][0]["values"], json!(["r1"]));
}

#[test]
fn a_pod_of_another_owner_gets_an_installer_and_an_agent_after_its_own() {
    let mut pod = object(json!({"spec": {
        "hostNetwork": true,
        "initContainers": [{"name": "fetch"}],
        "containers": [{"name": "a", "securityContext": {"runAsUser": 1000}}],
    }}));
    inject(
        &mut pod,
        0,
        &Sidecars { config: &config(), authority: "PEM".into() },
        Default::default(),
        None,
    )
    .unwrap();
    let spec = &json!(pod)["spec"];
    let (installer, agent) = (&spec["initContainers"][1], &spec["initContainers"][3]);
    let arguments = |it: &Value| object::<Vec<String>>(it["args"].clone()).join(" ");
    assert_eq!(
        arguments(installer),
        "install /rankwarden/files/rankwarden --assets=/rankwarden/files/assets"
    );
    assert_eq!(
        arguments(agent),
        "attend -- agent --shared /rankwarden/shared --incidents /rankwarden/files/incidents \
         --operator https://operator.system.svc --token /rankwarden/token/token \
         --address=10.96.0.9 --attached"
    );
    let volumes = ["rankwarden-files", "rankwarden-shared", "rankwarden-token"];
    assert_eq!(each(&spec["volumes"], "name"), volumes);
    assert_eq!(each(&agent["volumeMounts"], "name"), volumes);
    assert_eq!(each(&installer["volumeMounts"], "name"), volumes[..2]);
    assert_eq!(each(&spec["imagePullSecrets"], "name"), ["ours"]);
    for container in [installer, agent] {
        assert_eq!(container["securityContext"]["runAsUser"], 1000);
        assert_eq!(container["resources"], json!({}));
    }
}

#[test]
fn the_runs_of_a_sweep_are_one_program() {
    let of = |line: &str| {
        let trainer = object(json!({"name": "a", "image": "b", "command": ["bash", "-c", line]}));
        program(None, Some(&trainer))
    };
    assert_eq!(of("python train.py --lr 0.1"), of("python train.py --lr 0.2"));
    assert_ne!(of("python train.py --lr 0.1"), of("python distil.py --lr 0.1"));
}

#[test]
fn a_trainers_own_list_of_secrets_is_added_to() {
    let from_secret = json!({"secretKeyRef": {"name": "db", "key": "url"}});
    let mut trainer = object(json!({"name": "a", "env": [
        {"name": env::SECRETS, "value": "LICENCE"}, {"name": "DB", "valueFrom": from_secret},
    ]}));
    set_variables(&mut trainer, []);
    assert_eq!(trainer.env.unwrap()[0].value.as_deref(), Some("LICENCE,DB"));
}
