//! In the tables, a secret stands between `«` and `»`. `§` stands for 36 letters and digits, so that
//! no scanner finds a token in this file.

use proptest::prelude::*;
use rankwarden_protocol::env;
use serde_json::json;

use super::*;

fn among(variables: &[(&str, &str)]) -> Secrets {
    let owned: Vec<_> = variables.iter().map(|(n, v)| (n.to_string(), v.to_string())).collect();
    Secrets(variables::secret_values(&owned, |path| path == "/etc/key.json"))
}

/// A row's text, and what must be left of it.
fn spelt_out(row: &str) -> (String, String) {
    let row = row.replace('§', &"a1B2".repeat(9));
    let parts = row.split(['«', '»']).enumerate();
    (
        row.replace(['«', '»'], ""),
        parts.map(|(at, it)| if at % 2 == 0 { it } else { MARK }).collect(),
    )
}

/// Evidence is redacted when it is saved and again when it is read, which must change no more.
#[track_caller]
fn check(secrets: &Secrets, rows: &[&str]) {
    let wrong = rows.iter().filter_map(|row| {
        let (text, want) = spelt_out(row);
        let (once, twice) = (secrets.redact(&text), secrets.redact(&want));
        (once != want || twice != want).then(|| format!("{row}\n  once:  {once}\n  twice: {twice}"))
    });
    let wrong: Vec<_> = wrong.collect();
    assert!(wrong.is_empty(), "\n{}", wrong.join("\n"));
}

#[test]
fn a_secret_argument_is_known_without_its_flag() {
    let command = "train.py --api-key first-value --db=redis://:second-value@db --model some-model";
    let secrets = Secrets::of_arguments(&Vec::from_iter(command.split(' ').map(String::from)));
    check(&secrets, &["401: «first-value» and «second-value» are not for some-model in train.py"]);
}

#[test]
fn a_variable_is_secret_by_its_name_or_by_the_list() {
    for (name, value, want) in [
        ("HF_TOKEN", "12345678", true),
        ("HF_TOKEN", "1234567", true),
        ("HF_TOKEN", "123", false),
        ("WANDB_API_KEY", "12345678", true),
        ("PGPASSWORD", "12345678", true),
        ("db_pass", "12345678", true),
        ("AWS_SECRET_ACCESS_KEY", "/2345678", true),
        ("AZURE_STORAGE_CONNECTION_STRING", "12345678", true),
        ("LICENCE", "12345678", true),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/key.json", false),
        ("AWS_WEB_IDENTITY_TOKEN_FILE", "/not/there", false),
        ("TOKENIZERS_PARALLELISM", "12345678", false),
        ("MAX_TOKENS", "12345678", false),
        ("EOS_TOKEN", "<|endoftext|>", false),
        ("AUTH_SERVICE_HOST", "10.0.0.100", false),
        ("MONKEY", "12345678", false),
        ("PWD", "/not/there", false),
    ] {
        let secrets = among(&[(name, value), (env::SECRETS, "OTHER, LICENCE")]);
        assert_eq!(secrets.redact(value), if want { MARK } else { value }, "{name}={value}");
    }
}

#[test]
fn the_values_of_variables() {
    let secrets = among(&[
        ("A_KEY", "open-sesame"),
        ("B_KEY", "open-sesame-é2"),
        ("C_KEY", r#"a\b"c/d+e.f"#),
        ("KEY", "first line of the key\nsecond line of the key"),
    ]);
    let rows = [
        "«open-sesame-é2», «open-sesame»",
        "[0]: «first line of the key»\n[0]: «second line of the key»",
        r#"'«a\\b"c/d+e.f»' "«a\\b\"c/d+e.f»" /?q=«a%5Cb%22c%2Fd%2Be.f»"#,
        "login('«open-sesa»...\nand «open-ses».",
        "open-sesa is another word",
    ];
    check(&secrets, &rows);
}

#[test]
fn arguments() {
    let rows = [
        "Command '['false', '--password', '«x»', '--api-key', '«y z»', '--lr', '1']' returned 1.",
        r#"["run","--hf_token","«x»","--client-secret=«a b»","-v"]"#,
        r#"{"error": "ran [\"--password\", \"«x»\"]"}"#,
        r#"['--password', '«it\'s»', '--token', "«it's»"]"#,
        "['run',\n '--password',\n '«x»']",
        "args:\n  - --api-key\n  - «x»\n  - --fast",
        "+ train --api-key «x» --token=«y» --wandb-key «z» -password «w» --lr 1",
        "train --password '«a b»' --token \\\n  «x» --key «§»",
        "Command 'train --password «-x7!»' returned 1",
        "PGPASSWORD=«x» psql -h db; docker run -e HF_TOKEN=«y» image",
        "curl -u bob:«x» -sSu :«y» --user=bob:«z» host",
        "['curl', '-u', 'bob@a.example:«x»', 'host']",
        "docker login -u bob -p «x» host",
        "['docker', 'login', '-p', '«x»']",
        "sshpass -p «x» ssh -p 22 host",
        "mysql -h db -p«x» jobs",
        "redis-cli -h db -a «x» ping",
        "['wandb', 'login', '--relogin', '«§»']",
        "aws configure set aws_secret_access_key «x»",
        "npm config set //r.example/:_authToken «x» && git config --global github.token «y»",
        "mc alias set store https://s3.example bob «x» --api S3v4",
        "['mc', '--insecure', 'config', 'host', 'add', 'store', 'http://s3:9000', 'bob', '«x»']",
        "mc admin user add store bob «x»",
        "rclone config create store s3 access_key_id bob secret_access_key «x» region eu",
        "htpasswd -bc users bob «x»",
        "vault login «§»",
        "mongosh -u bob -p «x» db",
        "unzip -q -P «x» data.zip",
        "7z x -p«x» data.7z",
        "ossutil64 cp a oss://b -i id -k «x»",
        "smbclient //files/data -U bob%«x»",
        "lftp -u bob,«x» host",
        "train.py +logger.api_key=«x» model.layers=2",
    ];
    check(&Secrets::default(), &rows);
}

#[test]
fn urls() {
    let rows = [
        "postgres://me:«p%40ss»@db:5432/x redis://:«x»@db",
        "mongodb://me:«a@b#c»@db/x and amqp://me:«a/b»@mq/",
        "smtp://me@a.example:«x»@mail",
        "git+https://«§»@git.example/r.git@main https://«t0ken»@host",
        "https://«§»:«x-oauth-basic»@host https://«§»:@host nats://«§»@host",
        "https://oauth2:«x»@host",
        "https://h/a?token=«x»&b=1&api_key=«y»&access_token=«z» HTTP/1.1",
        "url: /v1/m?key=«x»&alt=json",
        "https://s/k?X-Amz-Credential=«a%2Fb»&X-Amz-Signature=«abc»&part=1",
        "denied: X-Amz-Signature=«0f1e2d» has expired",
        "https://s/k?sv=1&sig=«a%2Bc»'",
        "https://h/?next=%2Fa%3Faccess_token%3D«x»",
        "https://hooks.slack.com/services/«T0/B0/x»",
        r#""https:\/\/me:«x»@host""#,
    ];
    check(&Secrets::default(), &rows);
}

#[test]
fn names_in_settings_reprs_and_headers() {
    let rows = [
        "HOME=/root\nWANDB_API_KEY=«x»\nDB_PASS=«123»\nOPENAI_KEY=«y»\nAPI_KEY_PROD=«§»\nA=1",
        "DB_PASSWORD=«a&b,c;d'e(f»\nAWS_SECRET_ACCESS_KEY=«/aB+c»",
        "declare -x SITE_TOKEN=\"«x»\"",
        "environ({'HF_TOKEN': '«x»', 'RANK': '1', 'DB_PWD': '«y»'})",
        "Namespace(lr=0.1, client_secret='«a b»', token='«x»', hub_token=«y»)",
        "Login { user: \"bob\", password: Some(\"«x»\") }",
        r#"{"db_password": "«x»", "apiKey":"«y»", "password":«1234»,"n":1}"#,
        r#"{\"refreshToken\": \"«x»\"}"#,
        r#"[{"name": "HF_TOKEN", "value": "«x»"}, {"name": "RANK", "value": "1"}]"#,
        "- name: HF_TOKEN\n  value: «x»\n- name: RANK\n  value: 1",
        "db:\n  password: «correct horse»\n  host: db\n[rank0]: api_key: «x»",
        "client_secret: |\n  «one\n  two»\nhost: db",
        "aws_secret_access_key = «x/y»\npassword = «swordfish»",
        "| api_key | «S34fq9Zk1» |\n│ hub_token │ «a8Hs7dK2m» │\n| eos_token | </s> |",
        "  wandb_api_key ........ «x»\n  lr ........ 1",
        "os.environ['HF_TOKEN'] = '«x»'; os.environ.setdefault(\"API_KEY\", \"«y»\")",
        "def f(api_key: str = '«x»'): wandb.login(key=\"«§»\")",
        "get(url, auth=(«'bob', 'x'»)); HTTPBasicAuth('bob', '«x»'); api_keys=[«'a', 'b'»]",
        "Invalid API key: «abc123» for bob; access_token: «§»; bad token: «x7-y8-z9»",
        "X-Api-Key: «x»\r\nPRIVATE-TOKEN: «y»\r\nHost: h",
        "curl -H 'Authorization: Bearer «x»' -H \"X-Auth-Token: «y»\" -H 'X-Api-Key:«§»' h",
        "{'Authorization': 'Basic «eDp5==»', 'Proxy-Authorization': '«x»'}",
        "[(b'x-api-key', b'«x»')]",
        "Cookie: «a=b; session=c»\nAccept: */*",
        "{'Set-Cookie': '«id=x; Path=/»', 'Age': '1'}",
        "host=a password=«x» port=1",
        "AccountName=a;AccountKey=«x/y+z==»;EndpointSuffix=b",
        "Server=db;Pwd=«x»;User Id=bob UID=bob;PWD=«y»;",
        "machine api.wandb.ai\n  login user\n  password «x»",
    ];
    check(&Secrets::default(), &rows);
}

#[test]
fn shapes_of_tokens_and_keys() {
    let key = |edge: &str| format!("-----{edge} RSA PRIVATE KEY-----");
    let (begin, end) = (key("BEGIN"), key("END"));
    let rows = [
        "sent Bearer «§» and «eyJ§.§.§» here",
        r"«hf_§», «ghp_§»\n«glpat-§» «sk-ant-§» «nvapi-§» «wandb_v1_§» «xoxb-§» «ya29.§»",
        &format!("«AKIA{}» «local-{}»", "AB12".repeat(4), "ab12".repeat(10)),
        &format!("a\n«{begin}\n§\n{end}»\nb"),
        &format!("«{begin}\n§\n»KeyError: 1"),
        &format!("«§\nAB==\n{end}»\nb"),
    ];
    check(&Secrets::default(), &rows);
}

#[test]
fn colours_hide_nothing() {
    let rows = [
        "\x1b[35m«hf_§»\x1b[0m é",
        "\x1b[33mpassword\x1b[0m=\x1b[32m'«x»'\x1b[0m",
        "--token «a\x1b[1mb» c",
    ];
    check(&Secrets::default(), &rows);
}

#[test]
fn what_others_have_cut_short() {
    let rows = [
        "['--password', '«Fake»...",
        "login(«hf_aBcDeFg»...",
        "It said: «ghp_aBcDeFg».",
        "connect('postgres://me:«Fake»...",
    ];
    check(&Secrets::default(), &rows);
}

#[test]
fn what_a_diagnosis_needs_is_left_alone() {
    let rows = [
        "Connection closed by peer [127.0.0.1]:9370, tcp://10.0.0.1:29500/a@b",
        "tcp://[::1]:29500/a@b, tcp://master:None, auth:8080, vault-secret:8200, tcp://h:295...",
        "git@github.com:a/b.git ssh://git@host/r https://bob@host/r abfss://data2024set00001@acct/x",
        "docker://torch:2.8@sha256:§ hf://datasets/a/b@§",
        "commit § of /data/§/model.pt, cache_key=§, Key: ckpt/§/model.pt",
        "KeyError: 'password'",
        "KeyError: ['password', 'token', 'user']",
        "SyntaxError: unexpected token: end",
        "Unexpected token: '<' at 1",
        "eos_token='<|endoftext|>', pad_token=tokenizer.eos_token, num_tokens=4096",
        "{'mask_token': '[MASK]', 'sep_token': 'SEP', 'token': 50256, 'boi_token': '<img>'}",
        "--eos-token END --max-tokens 5 --tokenizer gpt2 --token-file /a --pad_token_id=0",
        "time per token: 12.53219ms, tokens: 4096000, pad token: <|finetune_right_pad_id|>",
        "token=None, use_auth_token=True, hub_token=<HUB_TOKEN>, password='', api_key=***",
        "login(token=args.hf_token, password=password, api_key=os.environ['K'], secret=read())",
        "def login(password: str, token: Optional[str] = None): input(\"Password: \")",
        "f'token={token}' \"password=\" + it; --token $HF_TOKEN; api_key: ${oc.env:KEY}",
        "token = Token(self.kind, 1); log('token=%r', it); {'Authorization': f'Bearer {token}'}",
        "usage: train [--token TOKEN] [--api-key API_KEY]; pass --token to log in",
        "argument --password: expected one argument; ['--use-auth-token', '--lr', '1']",
        "python -u train.py; docker run -u 1000:1000; srun -w login-1 -p gpu; mysql -p jobs",
        "mc alias set store https://s3.example",
        "mc cp a store/b; unzip -p a.zip; git config user.name Bob; aws configure set region eu",
        "PWD=/home/Bob GOOGLE_APPLICATION_CREDENTIALS=/etc/Key.json --private-key ~/.ssh/id_rsa",
        "key: store_based_barrier_key:1 (world_size=2), key=model.layers.0.self_attn.q_proj.weight",
        "Missing key(s): 'a'; missing_keys=['layer1.0.conv1.weight'], forward_pass=slow",
        "/app/secret.py:12 in token; cannot open /run/secrets/password: Permission denied",
        "secret \"keys\" not found; couldn't find key token in Secret team/keys",
        "failed to fetch oauth token: unexpected status: 401; secretName: Required value",
        "failed to fetch anonymous token: Get \"https://auth.example/token?scope=pull\"",
        "hf_hub_download(task-specific-parameters-of-the-model-in-use) needs hf_transfer.",
        "the bearer of bad news é; PASS: gpu_memory_test",
    ];
    check(&Secrets::default(), &rows);
}

#[test]
fn a_cut_leaves_no_half_of_a_secret() {
    let secrets = among(&[("A_KEY", "QQQQ-QQQQQ")]);
    for secret in ["QQQQ-QQQQQ", "https://QQQQQQQQQQQQQQQQ@host", &format!("hf_{}", "Q".repeat(34))]
    {
        let text = format!("é it was {secret} that failed");
        for limit in 3..text.len() {
            let cut = secrets.truncate(&text, limit);
            assert!(!cut.contains('Q') && cut.len() <= limit && cut.ends_with(CUT), "{cut}");
        }
    }
    assert_eq!(secrets.truncate("nothing to hide here", 13), "nothing to...");
}

#[test]
fn json_is_redacted_by_its_keys_and_its_lists() {
    let document = |secret: &str, number: serde_json::Value| {
        json!({
            "db": {"eos_token": "</s>", "host": "db-1", "password": secret, "db_pass": "None"},
            "pin": {"password": number, "token": 7},
            "env": [{"name": "HF_TOKEN", "value": secret}, {"name": "RANK", "value": "1"}],
            "argv": ["run", "--api-key", secret, "--use-auth-token", "--lr", "1"],
            "api_keys": [secret],
        })
    };
    let redacted = Secrets::default().redact_json(&document("a \"b\" c", json!(1234)).to_string());
    assert_eq!(redacted, document(MARK, json!(MARK)).to_string());
    let (text, want) = spelt_out(r#"["curl","-u","bob:«x»","https://«§»@host"]"#);
    assert_eq!(Secrets::default().redact_json(&text), want);
}

#[test]
fn a_value_is_found_in_json_however_it_is_escaped() {
    let secrets = among(&[("A_KEY", "quo\"ted-é")]);
    let redacted = secrets.redact_json(r#"{"a": [{"b": "x quo\"ted-\u00e9"}], "n": 1}"#);
    assert_eq!(redacted, r#"{"a":[{"b":"x [redacted]"}],"n":1}"#);
}

proptest! {
    #[test]
    fn no_text_makes_it_panic(
        text in r#"(password|--token|key|Cookie|Authorization|https://|-u|hf_|\x1b\[1m|\.\.\.|é{1,130}|: |\|\n |[ =:'"\\@/,(\[\]\na1]){0,24}"#,
        limit in 0..64usize,
    ) {
        let secrets = among(&[("A_KEY", "aééééééé")]);
        secrets.truncate(&secrets.redact(&text), limit);
        secrets.redact_json(&json!([text, "-u", text, {&text: text}]).to_string());
    }
}

#[test]
fn a_short_value_is_redacted_as_a_whole_word_unless_it_is_a_switch_or_has_a_vague_name() {
    let secrets = among(&[("DB_PASSWORD", "tiger7"), ("SHARD_KEY", "4096"), ("API_KEY", "None")]);
    check(&secrets, &["login with «tiger7» failed", "tiger77 atiger7", "4096 bytes, got None"]);
    let secrets = among(&[("DB_PASSWORD", "tiger"), ("SPLIT_KEY", "train")]);
    check(&secrets, &["login with «tiger» failed in train.py"]);
    check(&among(&[("PGPASSWORD", "4829173")]), &["login with «4829173» failed", "14829173"]);
}
