//! Headless Chromium, steered over its DevTools pipe.

use std::{env, fs::File, path::Path, process::Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::{Child, ChildStdin, ChildStdout},
};

use super::{command, eventually, in_time};

/// One tab. Dropping it kills the browser.
pub(crate) struct Browser {
    _process: Child,
    _profile: TempDir,
    commands: ChildStdin,
    messages: BufReader<ChildStdout>,
    session: Option<Value>,
    events: Vec<Value>,
}

impl Browser {
    /// It can reach loopback alone. `prelude` runs before the page's own script.
    pub(crate) async fn open(url: &str, prelude: &str) -> Self {
        let profile = tempfile::Builder::new().prefix("weft-chromium-").tempdir().unwrap();
        let mut process = command("sh")
            .args(["-c", r#"exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1"#, "sh"])
            // Its sandbox cannot start as root, nor in most containers.
            .args(["--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage"])
            .args(["--remote-debugging-pipe", "--disable-background-networking"])
            .args(["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"])
            .arg(format!("--user-data-dir={}", profile.path().display()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut browser = Self {
            commands: process.stdin.take().unwrap(),
            messages: BufReader::new(process.stdout.take().unwrap()),
            _process: process,
            _profile: profile,
            session: None,
            events: Vec::new(),
        };
        let tab = browser.call("Target.createTarget", json!({"url": "about:blank"})).await;
        let attach = json!({"targetId": tab["targetId"], "flatten": true});
        browser.session =
            Some(browser.call("Target.attachToTarget", attach).await["sessionId"].take());
        browser.call("Log.enable", json!({})).await;
        browser.call("Network.enable", json!({})).await;
        browser.call("Page.enable", json!({})).await;
        browser.call("Page.addScriptToEvaluateOnNewDocument", json!({"source": prelude})).await;
        browser.call("Page.navigate", json!({"url": url})).await;
        browser
    }

    /// The result, which is null if the call failed, as one does while the page reloads.
    pub(crate) async fn call(&mut self, method: &str, params: Value) -> Value {
        let mut call = json!({"id": 1, "method": method, "params": params});
        if let Some(session) = &self.session {
            call["sessionId"] = session.clone();
        }
        self.commands.write_all(format!("{call}\0").as_bytes()).await.unwrap();
        loop {
            let mut bytes = Vec::new();
            in_time(method, self.messages.read_until(0, &mut bytes)).await.unwrap();
            assert_eq!(bytes.pop(), Some(0), "Chromium has exited");
            let mut message: Value = serde_json::from_slice(&bytes).unwrap();
            match message.get("id") {
                Some(_) => return message["result"].take(),
                None => self.events.push(message),
            }
        }
    }

    /// The value of an expression, once the page has loaded and it is neither null nor false.
    pub(crate) async fn value(&mut self, expression: &str) -> Value {
        let loaded =
            format!("location.host != '' && document.readyState == 'complete' && ({expression})");
        let params = json!({"expression": loaded, "returnByValue": true});
        eventually(expression, async || {
            let mut outcome = self.call("Runtime.evaluate", params.clone()).await;
            outcome
                .pointer_mut("/result/value")
                .map(Value::take)
                .filter(|value| !value.is_null() && *value != false)
        })
        .await
    }

    /// Waits until the first element that matches shows `wanted`, and gives all that it shows.
    pub(crate) async fn shows(&mut self, selector: &str, wanted: &str) -> String {
        let text = format!("document.querySelector({})?.innerText", json!(selector));
        let shown = self.value(&format!("{text}?.includes({}) && {text}", json!(wanted))).await;
        shown.as_str().unwrap().into()
    }

    /// What each element that matches shows now.
    pub(crate) async fn texts(&mut self, selector: &str) -> Vec<String> {
        let all =
            format!("[...document.querySelectorAll({})].map(it => it.innerText)", json!(selector));
        serde_json::from_value(self.value(&all).await).unwrap()
    }

    /// Waits for an element that matches, and clicks it.
    pub(crate) async fn click(&mut self, selector: &str) {
        self.value(&format!("document.querySelector({}).click(), true", json!(selector))).await;
    }

    /// If `SCREENSHOTS` names a folder, saves the whole page there: light and dark, wide and narrow.
    pub(crate) async fn photograph(&mut self, name: &str) {
        let Some(folder) = env::var_os("SCREENSHOTS") else { return };
        self.call("Emulation.setScrollbarsHidden", json!({"hidden": true})).await;
        for (scheme, width) in [("light", 400), ("dark", 400), ("light", 1280), ("dark", 1280)] {
            let media = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
            self.call("Emulation.setEmulatedMedia", media).await;
            let size =
                json!({"width": width, "height": 600, "deviceScaleFactor": 1, "mobile": false});
            self.call("Emulation.setDeviceMetricsOverride", size).await;
            let shot =
                self.call("Page.captureScreenshot", json!({"captureBeyondViewport": true})).await;
            let file =
                File::create(Path::new(&folder).join(format!("{name}-{scheme}-{width}.png")));
            let mut decoder = command("base64");
            let mut decoder =
                decoder.arg("-d").stdin(Stdio::piped()).stdout(file.unwrap()).spawn().unwrap();
            let encoded = shot["data"].as_str().unwrap().as_bytes();
            decoder.stdin.take().unwrap().write_all(encoded).await.unwrap();
            assert!(decoder.wait().await.unwrap().success());
        }
    }

    /// The parameters of each such event so far.
    pub(crate) fn events(&self, method: &str) -> Vec<&Value> {
        let events = self.events.iter().filter(|event| event["method"] == method);
        events.map(|event| &event["params"]).collect()
    }
}
