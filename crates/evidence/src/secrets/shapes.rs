//! Secrets that are known by how they look: keys, tokens, parts of URLs, some programs' arguments.

use std::sync::LazyLock;

use regex::bytes::Regex;

use super::values::is_generated;
use super::{Span, is_cut_before, pattern};

/// What `<gap>` stands for: the space between two arguments, in a shell's line or in a list.
const GAP: &str = r#"(?:\\*['"])?(?:,\s+| +)(?:\\*['"])?|['"],['"]"#;
/// What `<word>` stands for: one argument.
const WORD: &str = r#"[^\s'"]*[^\s'"\\]"#;

/// The secret is in a shape's groups.
const SHAPES: [&str; 12] = [
    // Either end of a key may have been cut off.
    r"(-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?:(?s:.*?)-----END [A-Z ]*-----|(?:\s|\\n)*(?:[\w+/=]{16,}(?:\s|\\n)*)*))",
    r"((?:[\w+/=]+\r?\n)+-----END [A-Z ]*PRIVATE KEY[A-Z ]*-----)",
    r"(?i)\bBearer(?: +|%20)([\w.~+/=-]{16,})",
    r"(eyJ[\w-]{8,}\.[\w-]{8,}(?:\.[\w-]*)?)",
    r#"(?i)(?:[?&;]|x-amz-|x-goog-)(?:sig|signature)=([^\s&'"]+)|[?&](?:key|code|jwt)=([^\s&'"]+)"#,
    r"hooks\.slack\.com/\w+/([\w/-]+)|discord(?:app)?\.com/api/webhooks/([\w/-]+)|api\.telegram\.org/bot([\w:-]+)",
    // Short flags mean a password only to some programs.
    r"\b(?:(?:docker|podman|skopeo|oras|registry|az|oc)<gap>login)(?:<gap><word>)*?<gap>-p(?:<gap>|=)?(<word>)|\bmysql[a-z]*(?:<gap><word>)*?<gap>-p(<word>)|\bsshpass<gap>-p(?:<gap>)?(<word>)|\bredis-cli(?:<gap><word>)*?<gap>-a<gap>(<word>)",
    r"\b(?:(?:mongo(?:sh|dump|restore|import|export)?|cqlsh)(?:<gap><word>)*?<gap>-p|(?:(?:un)?zip|ipmitool)(?:<gap><word>)*?<gap>-P|(?:ossutil|obsutil|swanlab)(?:64)?(?:<gap><word>)*?<gap>-k|ldap[a-z]+(?:<gap><word>)*?<gap>-w)(?:<gap>|=)(<word>)|\b(?:7z[ar]?|(?:un)?rar)(?:<gap><word>)*?<gap>-p(<word>)",
    r"\b(?:smbclient(?:<gap><word>)*?<gap>-U(?:<gap>)?[\w\\/.@-]+%|lftp(?:<gap><word>)*?<gap>-u<gap>[\w.@-]+,)(<word>)",
    // Others take it by its position.
    r"\b(?:wandb|vault)<gap>login(?:<gap>--<word>)*<gap>([\w.-]{20,})|\b(?:mc|mcli)(?:<gap>-<word>)*<gap>(?:(?:alias<gap>set|config<gap>host<gap>add)(?:<gap><word>)*?<gap>https?://<word>|admin<gap>user<gap>add<gap><word>)<gap><word><gap>(<word>)|\bhtpasswd<gap>-[a-zA-Z]*b[a-zA-Z]*<gap><word><gap><word><gap>(<word>)",
    r"(?:\bconfig(?:ure)?(?:<gap>--?<word>)*<gap>set|\bgit<gap>config(?:<gap>--<word>)*)<gap>[\w./:-]*(?i:secret_access_key|token|password|api_?key)<gap>(<word>)|\brclone<gap>config<gap>(?:create|update|password)(?:<gap><word>)*?<gap>(?:pass|password|secret_access_key|client_secret)<gap>(<word>)",
    // A .netrc, and Python's requests.
    r#"\bmachine\s+\S+\s+login\s+\S+\s+password\s+(<word>)|(?:Basic|Digest)Auth\([^,()]+, *['"]([^'"\n]+)"#,
];

/// How each kind of token begins, and the fewest characters that follow.
const TOKENS: [(&str, usize); 5] = [
    (r"(?:hf_|api_org_|gh[pousr]_|npm_|gsk_|r8_|\bdapi)([A-Za-z0-9]+)", 30),
    (r"(?:github_pat_|wandb_v1_|AIza|nvapi-|pypi-Ag|ya29\.|hvs\.|\bsk-)([\w-]+)", 30),
    (r"(?:glpat-|dckr_pat_|xox[abprs]-|xapp-|[sr]k_live_)([\w-]+)", 20),
    (r"(?:AKIA|ASIA)([A-Z0-9]+)", 16),
    // The key to a server of Weights & Biases.
    (r"\blocal-([0-9a-f]+)\b", 40),
];
/// Of a token that was cut short, fewer characters give nothing away.
const SHORTEST_STUMP: usize = 6;

pub fn find(text: &str) -> Vec<Span> {
    static COMPILED: LazyLock<[Regex; SHAPES.len()]> = LazyLock::new(|| SHAPES.map(compile));
    let mut spans = Vec::new();
    for found in COMPILED.iter().flat_map(|shape| shape.captures_iter(text.as_bytes())) {
        spans.extend(found.iter().skip(1).flatten().map(|secret| secret.range()));
    }
    tokens(text.as_bytes(), &mut spans);
    logins(text, &mut spans);
    user_flags(text.as_bytes(), &mut spans);
    spans
}

fn compile(shape: &str) -> Regex {
    let shape = shape.replace("<gap>", &format!("(?:{GAP})")).replace("<word>", WORD);
    Regex::new(&format!("(?-u){shape}")).expect("a valid shape")
}

fn tokens(text: &[u8], spans: &mut Vec<Span>) {
    static ANY: LazyLock<Regex> = LazyLock::new(|| compile(&TOKENS.map(|it| it.0).join("|")));
    for found in ANY.captures_iter(text) {
        let mut kinds = found.iter().skip(1).zip(TOKENS);
        let Some((body, length)) = kinds.find_map(|(body, it)| Some((body?, it.1))) else {
            continue;
        };
        // `hf_transfer` is a module.
        let is_stump = body.len() >= SHORTEST_STUMP
            && is_cut_before(&text[body.end()..])
            && body.as_bytes().iter().any(u8::is_ascii_uppercase);
        spans.extend((body.len() >= length || is_stump).then(|| found.get_match().range()));
    }
}

/// What a URL has before its `@`.
fn logins(text: &str, spans: &mut Vec<Span>) {
    // People leave a password's `/`, `#` and `@` as they are, but a port and a path are none.
    let login = pattern!(
        r#"([a-z]*):\\?/\\?/([^\s/:'"\[]*)(?::([^\s/'"]*|[^\s/'"]*[^\s/'"\d][^\s/'"]*/[^\s'"@]*))?@(sha256:)?"#
    );
    for found in login.captures_iter(text.as_bytes()).filter(|it| it.get(4).is_none()) {
        let (scheme, password) = (&found[1], found.get(3));
        let Some(user) = found.get(2) else { continue };
        let name = &text[user.range()];
        let is_token = match password.map(|it| it.as_bytes()) {
            // Azure's storage has its container there.
            _ if scheme.starts_with(b"abfs") || scheme.starts_with(b"wasb") => false,
            None | Some(b"" | b"x-oauth-basic") if scheme.starts_with(b"http") => {
                name.len() >= 16 || name.contains(|c: char| c.is_ascii_digit())
            }
            _ => is_generated(name),
        };
        spans.extend(
            is_token.then(|| user.range()).into_iter().chain(password.map(|it| it.range())),
        );
    }
    // A cut may have taken the `@`.
    let stump = pattern!(r#"://[^\s/:'"\[]*:(\d*[^\s/'"\d.@][^\s/'"@]*)\.\.\."#);
    let stumps = stump.captures_iter(text.as_bytes());
    spans.extend(stumps.filter_map(|found| Some(found.get(1)?.range())));
}

/// `-u user:password`, but not a container's `-u 1000:1000` or a URL.
fn user_flags(text: &[u8], spans: &mut Vec<Span>) {
    static FLAG: LazyLock<Regex> = LazyLock::new(|| {
        compile(
            r#"(?:^|[\s'"])(?:-[fkLsSv]*u<gap>|--(?:proxy-)?user(?:<gap>|=))([\w.@+-]*):(<word>)"#,
        )
    });
    for found in FLAG.captures_iter(text) {
        let is_number = |part: &[u8]| !part.is_empty() && part.iter().all(u8::is_ascii_digit);
        if !is_number(&found[1]) && !found[2].starts_with(b"//") && !found[2].starts_with(b"$") {
            spans.extend(found.get(2).map(|password| password.range()));
        }
    }
}
