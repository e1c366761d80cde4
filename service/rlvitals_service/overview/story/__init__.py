"""An incident as a story, composed once for the page, the command and the clipboard.

model       the story's parts, as the API gives them
compose     gathers those parts from the store
timeline    puts the alerts and the relaunches in order
cause       says what is known of the cause, and how surely
figures     reads each related metric before, during and after the trouble
markdown    writes the story as Markdown
"""
