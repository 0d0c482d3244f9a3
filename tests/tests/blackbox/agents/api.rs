//! A model that plays a script, behind the APIs of Anthropic, OpenAI and Google.

use belljar_tests::mocks::{Mock, Reply, Seen, reply};
use serde_json::{Value, json};

/// Every host that a built-in recipe allows.
pub const HOSTS: [&str; 6] = [
    "api.anthropic.com",
    "api.openai.com",
    "chatgpt.com",
    "cloudcode-pa.googleapis.com",
    "generativelanguage.googleapis.com",
    "www.googleapis.com",
];
/// What the model says once its script has run.
pub const LAST_WORDS: &str = "The script has been played";
/// The ChatGPT account that the mock knows.
pub const ACCOUNT: &str = "made-up-account";

/// One tool call.
#[derive(Clone, Copy)]
pub enum Step {
    /// A command for the agent's shell tool.
    Shell(&'static str),
    /// A server's name, and its tool's.
    Mcp(&'static str, &'static str),
}

/// Answers each turn with the first step whose result the conversation does not have yet.
pub fn model(script: &'static [Step]) -> Mock {
    Mock::start(move |request| {
        let body: Value = serde_json::from_slice(&request.body).unwrap_or_default();
        let json = |value: Value| {
            reply(
                200,
                &[("content-type", "application/json")],
                value.to_string(),
            )
        };
        match request.path.rsplit(['/', ':']).next().unwrap() {
            // This has Codex go on without a WebSocket.
            _ if !request.header("upgrade").is_empty() => reply(426, &[], ""),
            "messages" => anthropic(&body, script),
            "responses" => openai(&body, script),
            "streamGenerateContent" => events([google(request, &body, script)]),
            "generateContent" => json(google(request, &body, &[])),
            "models" => json(json!({ "models": [] })),
            "check" => json(json!({ "accounts": [{
                "id": ACCOUNT,
                "workspace_backend_origin": "https://chatgpt.com",
                "account_routing_override": "NO_CONSTRAINT",
            }] })),
            "loadCodeAssist" => json(json!({
                "currentTier": { "id": "standard-tier" },
                "cloudaicompanionProject": "made-up",
            })),
            _ => reply(404, &[], "{}"),
        }
    })
}

/// The requests that were turns of a conversation.
pub fn turns(mock: &Mock) -> Vec<Seen> {
    let ends = ["/messages", "/responses", ":streamGenerateContent"];
    let is_turn = |it: &Seen| it.method == "POST" && ends.iter().any(|end| it.path.ends_with(end));
    mock.seen().into_iter().filter(is_turn).collect()
}

fn events(events: impl IntoIterator<Item = Value>) -> Reply {
    let event = |data: Value| match data["type"].as_str() {
        Some(name) => format!("event: {name}\ndata: {data}\n\n"),
        None => format!("data: {data}\n\n"),
    };
    let body: String = events.into_iter().map(event).collect();
    reply(200, &[("content-type", "text/event-stream")], body)
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn anthropic(body: &Value, script: &[Step]) -> Reply {
    let blocks = items(&body["messages"]).flat_map(|message| items(&message["content"]));
    let done = blocks.filter(|it| it["type"] == "tool_result").count();
    // A request without tools is for a title or the like.
    let step = items(&body["tools"]).next().and(script.get(done));
    let call = |name: String, input: Value| {
        (
            json!({ "type": "tool_use", "id": format!("toolu_{done}"), "name": name, "input": {} }),
            json!({ "type": "input_json_delta", "partial_json": input.to_string() }),
            "tool_use",
        )
    };
    let (block, delta, stop) = match step {
        Some(Step::Shell(command)) => call("Bash".into(), json!({ "command": command })),
        Some(Step::Mcp(server, tool)) => call(format!("mcp__{server}__{tool}"), json!({})),
        None => (
            json!({ "type": "text", "text": "" }),
            json!({ "type": "text_delta", "text": LAST_WORDS }),
            "end_turn",
        ),
    };
    let usage = json!({ "input_tokens": 1, "output_tokens": 1 });
    let id = format!("msg_{}", items(&body["messages"]).count());
    events([
        json!({ "type": "message_start", "message": {
            "id": id, "type": "message", "role": "assistant", "model": body["model"], "content": [], "usage": usage,
        } }),
        json!({ "type": "content_block_start", "index": 0, "content_block": block }),
        json!({ "type": "content_block_delta", "index": 0, "delta": delta }),
        json!({ "type": "content_block_stop", "index": 0 }),
        json!({ "type": "message_delta", "delta": { "stop_reason": stop }, "usage": usage }),
        json!({ "type": "message_stop" }),
    ])
}

/// Codex offers one tool, which runs JavaScript that calls the others.
fn openai(body: &Value, script: &[Step]) -> Reply {
    let done = items(&body["input"]).filter(|it| it["type"] == "custom_tool_call_output");
    let done = done.count();
    let call = |code: String| {
        let patience = json!({ "yield_time_ms": 600_000 });
        let input = format!("// @exec: {patience}\n{code}");
        json!({ "type": "custom_tool_call", "call_id": format!("call_{done}"), "name": "exec", "input": input })
    };
    let item = match script.get(done) {
        Some(Step::Shell(command)) => call(format!(
            "let ran = await tools.exec_command({});
             while (ran.session_id) ran = await tools.write_stdin({{ session_id: ran.session_id }});
             text(ran)",
            json!({ "cmd": command })
        )),
        Some(Step::Mcp(server, tool)) => {
            call(format!("text(await tools.mcp__{server}__{tool}({{}}))"))
        }
        None => json!({
            "type": "message", "role": "assistant", "content": [{ "type": "output_text", "text": LAST_WORDS }],
        }),
    };
    events([
        json!({ "type": "response.created", "response": { "id": "made-up" } }),
        json!({ "type": "response.output_item.done", "item": item }),
        json!({ "type": "response.completed", "response": { "id": "made-up" } }),
    ])
}

/// With a login, the same request and answer each come in an envelope.
fn google(request: &Seen, body: &Value, script: &[Step]) -> Value {
    let is_wrapped = request.path.starts_with("/v1internal");
    let body = if is_wrapped { &body["request"] } else { body };
    let parts = items(&body["contents"]).flat_map(|content| items(&content["parts"]));
    let done = parts
        .filter(|it| it["functionResponse"].is_object())
        .count();
    let call =
        |name: String, args: Value| json!({ "functionCall": { "name": name, "args": args } });
    let part = match script.get(done) {
        Some(Step::Shell(it)) => call("run_shell_command".into(), json!({ "command": it })),
        Some(Step::Mcp(server, tool)) => call(format!("mcp_{server}_{tool}"), json!({})),
        // The CLI first asks which model the prompt needs.
        None if body["generationConfig"]["responseMimeType"] == "application/json" => {
            let rating = json!({ "complexity_reasoning": "none", "complexity_score": 1 });
            json!({ "text": rating.to_string() })
        }
        None => json!({ "text": LAST_WORDS }),
    };
    let answer = json!({ "candidates": [{
        "content": { "role": "model", "parts": [part] }, "finishReason": "STOP",
    }] });
    match is_wrapped {
        true => json!({ "response": answer }),
        false => answer,
    }
}
