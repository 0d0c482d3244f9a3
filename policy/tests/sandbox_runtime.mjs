// Asks sandbox-runtime for its verdicts: reads [{settings, host, port}] and prints [{valid, allowed}].
// Its schema, host checks and matcher decide. Nothing is started or dialled.
import { readFileSync } from 'node:fs';

const load = (name) => import(`./node_modules/@anthropic-ai/sandbox-runtime/dist/sandbox/${name}.js`);
const { SandboxRuntimeConfigSchema } = await load('sandbox-config');
const { matchesDomainPatternWithPort } = await load('domain-pattern');
const { canonicalizeHost, isValidHost } = await load('parent-proxy');

const answers = JSON.parse(readFileSync('cases.json', 'utf8')).map(({ settings, host, port }) => {
  const name = canonicalizeHost(host) ?? host;
  const lists = (patterns) => patterns.some((pattern) => matchesDomainPatternWithPort(name, port, pattern));
  const { allowedDomains, deniedDomains } = settings.network;
  return {
    valid: SandboxRuntimeConfigSchema.safeParse(settings).success,
    allowed: isValidHost(host) && !lists(deniedDomains) && lists(allowedDomains),
  };
});
console.log(JSON.stringify(answers));
