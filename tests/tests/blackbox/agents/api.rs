//! A mock language model that follows a script, and speaks the APIs of Anthropic, OpenAI and
//! Google.

use belljar_tests::mocks::{Mock, RecordedRequest, Reply, reply};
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
/// The model's reply after the last step of its script.
pub const FINAL_REPLY: &str = "The script has been played";
/// The ChatGPT account that the mock knows.
pub const ACCOUNT: &str = "made-up-account";

/// One tool call.
#[derive(Clone, Copy)]
pub enum Step {
    /// A command for the coding agent's shell tool.
    Shell(&'static str),
    /// The name of an MCP server, and the name of its tool.
    Mcp(&'static str, &'static str),
}

/// Starts the mock. It answers each turn with the first step of `script` that has no result in the
/// conversation yet. After the last step it replies with [`FINAL_REPLY`]. It also answers the
/// coding agents' start-up requests about models and accounts.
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
            // Refusing the upgrade makes Codex fall back from a WebSocket to HTTP.
            _ if !request.header("upgrade").is_empty() => reply(426, &[], ""),
            "messages" => anthropic(&body, script),
            "responses" => openai(&body, script),
            "streamGenerateContent" => event_stream([google(request, &body, script)]),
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

/// Returns the requests that were turns of a conversation.
pub fn turns(mock: &Mock) -> Vec<RecordedRequest> {
    let ends = ["/messages", "/responses", ":streamGenerateContent"];
    let is_turn =
        |it: &RecordedRequest| it.method == "POST" && ends.iter().any(|end| it.path.ends_with(end));
    mock.seen().into_iter().filter(is_turn).collect()
}

/// Builds a response of server-sent events. An event's `type` field, if any, is also its name.
fn event_stream(events: impl IntoIterator<Item = Value>) -> Reply {
    let event = |data: Value| match data["type"].as_str() {
        Some(name) => format!("event: {name}\ndata: {data}\n\n"),
        None => format!("data: {data}\n\n"),
    };
    let body: String = events.into_iter().map(event).collect();
    reply(200, &[("content-type", "text/event-stream")], body)
}

/// Iterates over a JSON array. Any other value counts as empty.
fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// Answers one turn in the format of Anthropic's Messages API.
fn anthropic(body: &Value, script: &[Step]) -> Reply {
    let blocks = items(&body["messages"]).flat_map(|message| items(&message["content"]));
    let steps_done = blocks.filter(|it| it["type"] == "tool_result").count();
    // A request without tools is a side request, such as for a title, and gets no tool call.
    let step = if items(&body["tools"]).next().is_some() {
        script.get(steps_done)
    } else {
        None
    };
    let call = |name: String, input: Value| {
        (
            json!({ "type": "tool_use", "id": format!("toolu_{steps_done}"), "name": name, "input": {} }),
            json!({ "type": "input_json_delta", "partial_json": input.to_string() }),
            "tool_use",
        )
    };
    let (block, delta, stop) = match step {
        Some(Step::Shell(command)) => call("Bash".into(), json!({ "command": command })),
        Some(Step::Mcp(server, tool)) => call(format!("mcp__{server}__{tool}"), json!({})),
        None => (
            json!({ "type": "text", "text": "" }),
            json!({ "type": "text_delta", "text": FINAL_REPLY }),
            "end_turn",
        ),
    };
    let usage = json!({ "input_tokens": 1, "output_tokens": 1 });
    let id = format!("msg_{}", items(&body["messages"]).count());
    event_stream([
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

/// Answers one turn in the format of OpenAI's Responses API. Codex offers a single tool, which runs
/// JavaScript that calls its other tools.
fn openai(body: &Value, script: &[Step]) -> Reply {
    let steps_done = items(&body["input"]).filter(|it| it["type"] == "custom_tool_call_output");
    let steps_done = steps_done.count();
    let call = |code: String| {
        let options = json!({ "yield_time_ms": 600_000 });
        let input = format!("// @exec: {options}\n{code}");
        json!({ "type": "custom_tool_call", "call_id": format!("call_{steps_done}"), "name": "exec", "input": input })
    };
    let item = match script.get(steps_done) {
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
            "type": "message", "role": "assistant", "content": [{ "type": "output_text", "text": FINAL_REPLY }],
        }),
    };
    event_stream([
        json!({ "type": "response.created", "response": { "id": "made-up" } }),
        json!({ "type": "response.output_item.done", "item": item }),
        json!({ "type": "response.completed", "response": { "id": "made-up" } }),
    ])
}

/// Answers one turn in the format of Google's API. With a login instead of a key, the request and
/// the response are each wrapped in another object.
fn google(request: &RecordedRequest, body: &Value, script: &[Step]) -> Value {
    let is_wrapped = request.path.starts_with("/v1internal");
    let body = if is_wrapped { &body["request"] } else { body };
    let parts = items(&body["contents"]).flat_map(|content| items(&content["parts"]));
    let steps_done = parts
        .filter(|it| it["functionResponse"].is_object())
        .count();
    let call =
        |name: String, args: Value| json!({ "functionCall": { "name": name, "args": args } });
    let part = match script.get(steps_done) {
        Some(Step::Shell(it)) => call("run_shell_command".into(), json!({ "command": it })),
        Some(Step::Mcp(server, tool)) => call(format!("mcp_{server}_{tool}"), json!({})),
        // The CLI first asks which model the prompt needs.
        None if body["generationConfig"]["responseMimeType"] == "application/json" => {
            let rating = json!({ "complexity_reasoning": "none", "complexity_score": 1 });
            json!({ "text": rating.to_string() })
        }
        None => json!({ "text": FINAL_REPLY }),
    };
    let answer = json!({ "candidates": [{
        "content": { "role": "model", "parts": [part] }, "finishReason": "STOP",
    }] });
    if is_wrapped {
        json!({ "response": answer })
    } else {
        answer
    }
}
