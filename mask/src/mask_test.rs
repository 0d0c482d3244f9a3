//! In these texts, `<<` and `>>` mark what must be masked. Everything else must stay.

use crate::{Format, Masked, Merge, Obstacle, Unparsable};

fn unmarked(text: &str) -> String {
    text.replace("<<", "").replace(">>", "")
}

fn mask(format: Format, text: &str) -> Masked {
    let masked = Masked::new(format, text.into(), b"seed", |_, _| false);
    masked.unwrap_or_else(|error| panic!("{error}: {text}"))
}

/// Checks that exactly the marked parts are masked, also as Windows would save the text.
fn check(format: Format, marked: &str) {
    let windows = format!("\u{feff}{}", marked.replace('\n', "\r\n"));
    for marked in [marked, &windows] {
        let text = unmarked(marked);
        let masked = mask(format, &text);
        let mut remarked = text.clone();
        for secret in masked.secrets.iter().rev() {
            remarked.insert_str(secret.span.end, ">>");
            remarked.insert_str(secret.span.start, "<<");
            let span = secret.span.clone();
            assert_ne!(masked.text()[span.clone()], text.as_bytes()[span]);
        }
        assert_eq!(remarked, marked);
        assert_eq!(masked.text().len(), text.len());
        // The masked text has the same keys.
        let keys = |text| {
            let entries = crate::formats::parse(format, text).unwrap();
            Vec::from_iter(entries.into_iter().map(|entry| entry.key))
        };
        assert_eq!(keys(masked.text()), keys(text.as_bytes()), "{marked}");
    }
}

#[test]
fn dotenv_syntax() {
    for line in [
        "API_KEY=<<hunter22>>",
        "export API_KEY = <<hunter22>>  # why",
        "  export\tapiKey='<<hunter \"22\" # x>>' # why",
        r#"SECRET="<<a \"b\" \\ c>>""#,
        "SECRET=`<<it's \"x\">>`",
        "SECRET=\"<<first\nsecond=2>>\"\nPORT=1",
        "SECRET=<<ab#cd>>",
        "SECRET=<<two words>>",
        "SECRET=\"<<ab\"cd>>\"",
        "SECRET=<<\"ab\"cd>>",
        "SECRET='<<abcd\\>>'\nOTHER='x'",
        "SECRET: <<hunter22>>",
        "'SECRET'=<<pässwörd>>",
        "SECRET=<<pa$sword1>>",
        "SECRET=${OTHER}\nTOKEN=$OTHER\nOTHER=<<hunter22>>",
        "SECRET=<<abcd>>${USER}<<efgh>>\nUSER=alice",
        "SECRET=${UNSET:-<<hunter22>>}",
        "# OLD_TOKEN=<<hunter22>>\n#PASSWORD=\"<<a b c d>>\" # old\n# PORT=3000",
        "A=1 # was password=<<hunter22>>",
        "# Token: required. See https://a.test/0123456789abcdef0123456789abcdef",
        "# the spare one is <<q7Zr2LmX9pW4vB8nK3jH>>",
        "set -a\nsource .env.base\nexport DEBUG\nFLAG\nEMPTY_KEY=\nSECRET=\"\"",
        "KEY=-----BEGIN PRIVATE KEY-----<<\nMIIEvQ+/\nab==\n>>-----END PRIVATE KEY-----\nA=1",
        r#"KEY="-----BEGIN EC PRIVATE KEY-----<<\nMIIEvQ\n>>-----END EC PRIVATE KEY-----\n""#,
    ] {
        check(Format::Dotenv, &format!("# first\n\n{line}\n"));
    }
}

#[test]
fn secret_values() {
    for line in [
        "DB_PASS=<<1234>>",
        "PGPASSWORD=<<postgres>>\nPGUSER=postgres",
        "DBPASS=<<hunter>>\nSSHPASS=<<hunter>>\nADMINPWD=<<hunter>>\nOPENAIKEY=<<hunter>>",
        "PASSCODE=<<1234>>\nSEED_PHRASE=\"<<apple dog fox>>\"\nDB_PASSWORD_ADMIN_USER=<<hunter>>",
        "SLACK=https://hooks.example.com/services/T01/<<MADEupmadeupMADEupmadeup>>",
        "SORT_KEY=<<q7Zr2LmX9pW4vB8nK3jH>>\nTOKEN_STORAGE=<<q7Zr2LmX9pW4vB8nK3jJ>>",
        "BOBBY_PASS=<<hunter>>\nCOMMON_KEY=<<hunter>>\nPASSWORD_MS=<<hunter>>\nJWT_SECRET=<<MY_KEY>>",
        "VITE_OPENAI_API_KEY=<<q7Zr2LmX9pW4vB8nK3jH>>\nVITE_FIREBASE_ADMIN_KEY=<<hunter22>>",
        "NEXT_PUBLIC_SUPABASE_ANON_KEY=q7Zr2LmX9pW4vB8nK3jH\nSUPABASE_ANON_KEY=<<hunter22>>",
        "VITE_SENTRY_DSN=https://0123456789abcdef0123456789abcdef@o1.sentry.example/2",
        "STRIPE=<<sk_live_abcdefghijkl>>",
        "AWS_ACCESS_KEY_ID=<<AKIAMADEUPMADEUP2345>>",
        "AWS_SECRET_ACCESS_KEY=<</q7Zr2LmX9pW4vB8/nK3jHq7Zr2LmX9pW4vB8nK3>>",
        "ANYTHING=<<q7Zr2LmX9pW4vB8nK3jH>>",
        "ANYTHING=<<Tr0ub4dor&3>>",
        "APP_KEY=base64:<<q7Zr2LmX9pW4vB8nK3j>>=",
        "AUTHORIZATION=Bearer <<hunter22>>",
        "DATABASE_URL=postgres://app:<<hunter22>>@db.example.com:5432/app?sslmode=require",
        "DATABASE_URL='postgres://app:<<p@ss/w#rd>>@db.example.com/app'",
        "REDIS=redis://:<<hunter22>>@cache,redis://:<<hunter33>>@other",
        "URL=mysql://${USER}:${P}@db.example.com\nP=<<hunter22>>\nUSER=alice",
        "SENTRY_DSN=https://<<0123456789abcdef0123456789abcdef>>@o1.sentry.example/2",
        "HOOK_URL=https://hooks.example.com/services/T01/<<q7Zr2LmX9pW4vB8nK3jH>>",
        "FEED=https://a.example.com/v1?page=2&api_key=<<hunter22>>",
        "STORE=Server=db.example.com;User Id=app;Password=<<hunter22>>;",
        "JDBC=jdbc:sqlserver://db.example.com;password=<<hunter22>>;a=b",
        "DB=app:<<hunter22>>@tcp(db.example.com)/app",
        r#"CONFIG={"user":"app","password":"<<hunter 22>>"}"#,
        "DB_HOST=db.example.com\nDB_PASSWORD=<<hunter22>>",
        "DB_HOST=localhost\nDB_PASSWORD=devpass\n#DB_PASSWORD=<<hunter22>>",
        "TOKEN=<<hunter22hunter22>>\nNOTE=is <<hunter22hunter22>>",
    ] {
        check(Format::Dotenv, &format!("{line}\n"));
    }
}

#[test]
fn other_values_stay() {
    let text = "NODE_ENV=production\nAPP_NAME=\"My Shop\"\nPORT=3000\nMAX_TOKENS=4096\n\
        MODEL=claude-3-5-sonnet-20241022\nAUTH_URL=https://a.example.com:8443/@me/login\n\
        TOKEN_TTL=15m\nUSE_PASSWORD=true\nTLS_KEY=./certs/dev.key\nAUTH_PROVIDER=github\n\
        TENANT_ID=01234567-89ab-cdef-0123-456789abcdef\nADMIN=Bob1@example.com\n\
        DATABASE_URL=postgres://app:devpass@localhost:5432/app\nPOSTGRES_PASSWORD=devpass\n\
        MAX_INPUT_TOKENS=1000000\nTOKEN_MAX_AGE=\"30 days\"\nTOKEN_EXPIRES_MS=604800000\n\
        PASSWORD_HASHER=bcrypt\nPASSWORD_RESET_ROUTE=/reset\nTOKEN_STORAGE=cookie\n\
        SORT_KEY=created_at\nBYPASS=staging\nHOOK=https://a.test/webhooks/stripe-payment-events\n\
        MAIL_HOST=127.0.0.1\nMAIL_PASSWORD=anything\nREPO=git@example.com:a/b.git\n";
    check(Format::Dotenv, text);
}

#[test]
fn other_formats() {
    let pem = "-----BEGIN RSA PRIVATE KEY-----<<\nMIIEvQ+/\n>>-----END RSA PRIVATE KEY-----\n";
    let certificate =
        "-----BEGIN CERTIFICATE-----\nq7Zr2LmX9pW4vB8nK3jH\n-----END CERTIFICATE-----\n";
    for (format, text) in [
        (
            Format::Script,
            "use flake\nexport A=1 TOKEN=<<hunter22>>\nif x; then\n  PASS=\"<<a b c>>\"; fi\n\
             export KEY=$(pass show key)\nhttps://me:<<hunter33>>@example.com\n",
        ),
        (
            Format::Settings,
            "registry=https://r.example.com/\n//r.example.com/:_authToken=<<hunter22>>\n\
             //s.example.com/:_authToken=${NPM_TOKEN}\n_auth=\"<<YTpiYw>>==\"\nalways-auth=true\n\
             ;_password=<<hunter33>>\n",
        ),
        (
            Format::Settings,
            "[distutils]\nindex-servers =\n  pypi\n[pypi]\nusername = __token__\n\
             password:<<a=bcd>>\n[b]\npassword =\n  <<hunter22>>\n",
        ),
        (
            Format::Settings,
            "users:\n- name: me\n  user:\n    token: '<<hunter22>>'\n    password: |\n      \
             <<ab:cd>>\n    username: me\n",
        ),
        (
            Format::Json,
            r#"{"type": "service_account", "client_email": "a@b.example", "client_id": "1234",
            "private_key": "-----BEGIN PRIVATE KEY-----<<\nMIIE\/v\n>>-----END PRIVATE KEY-----\n",
            "auths": {"r.example": {"auth": "<<YTpiYw>>=="}}, "tokens": ["<<a\"b\\c>>"]}"#,
        ),
        (
            Format::Toml,
            "name = 'a'\n# token = \"<<hunter11>>\"\n[registry]\ntoken = \"<<hunter22>>\"\n\
             [passwords]\nbob = '''<<hunter33>>'''\n",
        ),
        (
            Format::Netrc,
            "machine a.example login me password <<hunter22>>\nmachine localhost\n  password devpass\n\
             default login me\n  password \"<<a b c>>\"\n",
        ),
        (
            Format::Pgpass,
            "db.example:5432:*:me:<<hun\\:ter>>\nlocalhost:*:*:me:devpass\n",
        ),
        (Format::Key, &format!("{certificate}{pem}")),
        (Format::Key, certificate),
        (Format::Key, "<<0123456789abcdef>>\n"),
        (
            Format::Key,
            "PuTTY-User-Key-File-3: ssh-rsa\nPrivate-Lines: 1<<\nAAAA\n>>Private-MAC: 00\n",
        ),
        (Format::Pem, "{\"key\": \"q7Zr2LmX9pW4vB8nK3jH\"}"),
        (
            Format::GitConfig,
            "[remote \"origin\"]\n\turl = https://me:<<hunter22>>@127.0.0.1/a.git\n\
             \tpushurl = https://me@example.com/0123456789abcdef0123456789abcdef\n\
             [url \"https://<<ghp_madeUpMadeUpMadeUp12>>@example.com/\"]\n\tinsteadOf = x:\n\
             [http] extraheader = AUTHORIZATION: basic <<YTpiYw>>==\n\
             [user]\n\tsigningKey = 0123456789ABCDEF\n[branch \"sk-a-long-name-of-a-branch\"]\n\
             [credential]\n\thelper = \"!f() { echo password=<<hunter33>>; }; f\"\n",
        ),
        (
            Format::GitLog,
            "0 0123456789abcdef0123456789abcdef A <a@b> 1 +0\tpull https://x:<<hunter22>>@h.example/a: ok\n",
        ),
    ] {
        check(format, text);
    }
}

#[test]
fn agent_settings_and_templates() {
    check(
        Format::Json,
        r#"{"args": ["-y", "--api-key", "<<hunter22>>", "--no-auth", "--port", "3000"],
        "env": {"A_TOKEN": "<<hunter33>>", "B_TOKEN": "${B_TOKEN}", "C_KEY": "${input:c-key}"},
        "headers": {"Authorization": "Bearer ${env:TOKEN}", "X-Api-Key": "{env:KEY}"},
        "token": "$MY_TOKEN", "apiKeyHelper": "pass show key", "allow": ["Bash(python3:*)", "Read(./s3/**)"]}"#,
    );
    check(Format::Toml, "env_key = \"OPENAI_API_KEY\"\n");
    check(
        Format::Settings,
        "password: {{ .Values.password | b64enc }}\nsecret: <%= ENV[\"A\"] %>\n\
         secret_key_base: <<hunter22>>\n",
    );
}

#[test]
fn unparsable_texts() {
    for (format, text, error) in [
        (Format::Dotenv, "A=1\nB=\"open\nC=2\n", Unparsable::Line(2)),
        (Format::Dotenv, "the password is x\n", Unparsable::Line(1)),
        (Format::Dotenv, "A\0=\x001\0", Unparsable::NotText),
        (Format::Json, "{\n\"token\": \"x", Unparsable::Line(2)),
        (Format::Toml, "token = x", Unparsable::Line(1)),
        (Format::Opaque, "x", Unparsable::NotText),
    ] {
        let masked = Masked::new(format, text.into(), b"seed", |_, _| false);
        assert_eq!(masked.err(), Some(error), "{text}");
    }
}

/// A placeholder depends on the seed, the key and the shape, and never on the value.
#[test]
fn placeholders_are_stable() {
    let text = |seed: &[u8], text: &str| {
        let masked = Masked::new(Format::Dotenv, text.into(), seed, |_, _| false);
        String::from_utf8(masked.unwrap().text).unwrap()
    };
    let first = text(b"a", "TOKEN=ghp_madeUpMadeUpMadeUp12\n");
    assert!(first.starts_with("TOKEN=ghp_"));
    assert!(text(b"a", "A=1\nTOKEN=ghp_otherOtherOtherOthe1\n").ends_with(&first));
    assert_ne!(text(b"b", "TOKEN=ghp_madeUpMadeUpMadeUp12\n"), first);
}

#[test]
fn credentials_are_decoded() {
    let text = "KEY=\"a\\\"bcd\"\nURL=https://a:p%40ss@h.example\n#OLD_KEY=abcd\na.b-token=abcd\n";
    let masked = mask(Format::Dotenv, text);
    let found = masked
        .credentials()
        .map(|it| format!("{} {}", it.name, it.value));
    assert_eq!(
        Vec::from_iter(found),
        ["KEY a\"bcd", "URL p@ss", "a_b_token abcd"]
    );
}

const REAL: &str = "# keys\nAPI_KEY=hunter22\nDB_HOST=db.example\nDB_PASSWORD=hunter33\n\
                    URL=https://a:hunter44@h.example/\nPORT=1\n";

/// Merges the guest's `edit` of [`REAL`] into `host`. Returns the obstacle, and the text.
fn merged(host: &str, edit: impl Fn(&str) -> String) -> Result<(Option<Obstacle>, String), String> {
    let base = mask(Format::Dotenv, REAL);
    let guest = edit(str::from_utf8(base.text()).unwrap());
    let is_placeholder = |value: &[u8]| base.placeholders().any(|it| it == value);
    let merge = mask(Format::Dotenv, host).merge(base.text(), guest.as_bytes(), is_placeholder);
    let (obstacle, text) = match merge {
        Merge::Clean(text) => (None, text),
        Merge::NeedsForce(obstacle, text) => (Some(obstacle), text),
        Merge::Refused(key) => return Err(key),
    };
    assert!(!String::from_utf8(text.shown).unwrap().contains("hunter"));
    Ok((obstacle, String::from_utf8(text.real).unwrap()))
}

#[test]
fn edits_keep_real_values() {
    let edits: [fn(&str) -> String; 4] = [
        |text| format!("{text}NEW_TOKEN=guests-own\n"),
        |text| {
            text.replace("PORT=1", "PORT=2")
                .replace("# keys", "# the keys")
        },
        |text| text.replace("API_KEY", "# API_KEY"),
        |text| text.lines().rev().map(|line| format!("{line}\n")).collect(),
    ];
    for edit in edits {
        assert_eq!(merged(REAL, edit), Ok((None, edit(REAL))));
    }

    // The host has rotated a key and added one meanwhile.
    let host = REAL.replace("hunter22", "hunter22-longer") + "HOSTS_TOKEN=hunter55\n";
    let edit = |text: &str| text.replace("PORT=1", "PORT=2") + "NEW=1\n";
    assert_eq!(merged(&host, edit), Ok((None, edit(&host))));
}

#[test]
fn losing_a_value_needs_force() {
    let drops = |key: &str| Some(Obstacle::DropsValue(key.into()));
    assert_eq!(
        merged(REAL, |_| "A=1\n".into()),
        Ok((drops("API_KEY"), "A=1\n".into()))
    );
    for (key, old, new) in [
        ("API_KEY", "API_KEY", "OTHER_KEY"),
        ("URL", "h.example", "evil.example"),
    ] {
        let edit = |text: &str| text.replace(old, new);
        assert_eq!(merged(REAL, edit), Ok((drops(key), edit(REAL))));
    }

    // Even then, the outdated placeholder does not replace the rotated key.
    let host = REAL.replace("hunter22", "hunter22-longer");
    let forced = merged(&host.replace("PORT=1", "PORT=3"), |text| {
        text.replace("PORT=1", "PORT=2")
    });
    let conflict = Some(Obstacle::SameKey("PORT".into()));
    assert_eq!(forced, Ok((conflict, host.replace("PORT=1", "PORT=2"))));
}

#[test]
fn no_edit_unmasks_a_value() {
    for (key, old, new) in [
        ("API_KEY", "API_KEY=", "APP_NAME="),
        ("API_KEY", "API_KEY=", "# it was "),
        ("DB_PASSWORD", "db.example", "localhost"),
        ("URL", "h.example", "localhost"),
        ("API_KEY", "# keys", "not a statement"),
    ] {
        assert_eq!(
            merged(REAL, |text| text.replace(old, new)),
            Err(key.into()),
            "{new}"
        );
    }

    // A copy of a placeholder stays a placeholder.
    let copy = |text: &str| format!("{text}APP_NAME={}\n", &text[15..23]);
    let (obstacle, text) = merged(REAL, copy).unwrap();
    assert_eq!((obstacle, text.matches("hunter22").count()), (None, 1));
}
